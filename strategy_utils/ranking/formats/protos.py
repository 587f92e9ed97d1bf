"""Declares ExampleListWithContext (ELWC) and tf.Example, with inner messages left as bytes.

These have the field numbers of TensorFlow's own, so neither tensorflow-ranking nor
tensorflow-serving-api is needed.
"""

from google.protobuf import descriptor_pb2, message_factory

PACKAGE = "strategy_utils"

# Each message's fields, numbered from 1. A list repeats, and a name is another message.
_Field = descriptor_pb2.FieldDescriptorProto
_MESSAGES: dict[str, dict[str, int | str | list[int]]] = {
    "ExampleList": {"examples": [_Field.TYPE_BYTES], "context": _Field.TYPE_BYTES},
    "Features": {"entries": [_Field.TYPE_BYTES]},
    "Example": {"features": "Features"},
    "Merged": {"features": [_Field.TYPE_BYTES]},  # Examples end to end, each one's features apart.
    "Entry": {"name": _Field.TYPE_STRING, "feature": _Field.TYPE_BYTES},
    "Feature": dict.fromkeys(["bytes_list", "float_list", "int64_list"], _Field.TYPE_BYTES),
    "bytes_list": {"value": [_Field.TYPE_BYTES]},
    "float_list": {"value": [_Field.TYPE_FLOAT]},
    "int64_list": {"value": [_Field.TYPE_INT64]},
}


def _descriptors() -> descriptor_pb2.FileDescriptorSet:
    files = descriptor_pb2.FileDescriptorSet()
    file = files.file.add(name=f"{PACKAGE}/elwc.proto", package=PACKAGE, syntax="proto3")
    for title, fields in _MESSAGES.items():
        message = file.message_type.add(name=title)
        for number, (name, kind) in enumerate(fields.items(), 1):
            field = message.field.add(name=name, number=number, label=_Field.LABEL_OPTIONAL)
            if isinstance(kind, str):
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".{PACKAGE}.{kind}"
            elif isinstance(kind, list):
                field.type, field.label = kind[0], _Field.LABEL_REPEATED
            else:
                field.type = kind
    return files


DESCRIPTORS: bytes = _descriptors().SerializeToString()
_CLASSES = message_factory.GetMessages(_descriptors().file)
ExampleList, Example, Entry = (
    _CLASSES[f"{PACKAGE}.{n}"] for n in ("ExampleList", "Example", "Entry")
)
