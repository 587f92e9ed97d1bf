"""Writers of ranking files, for tests and benchmarks."""

import numpy as np


def example(features):
    """A serialised tf.Example. Python floats, ints and bytes keep their kind."""
    import tensorflow as tf

    message = tf.train.Example()
    for name, value in features.items():
        values = value if isinstance(value, list) else [value]
        first = values[0] if values else 0.0
        kind = {float: "float_list", int: "int64_list", bytes: "bytes_list"}[type(first)]
        own = getattr(message.features.feature[name], kind)
        own.SetInParent()
        own.value.extend(values)
    return message.SerializeToString()


def example_list(examples, context=None):
    """A serialised ExampleListWithContext, from a dictionary of features for each part."""
    fields = [_field(1, example(features)) for features in examples]
    return b"".join(fields) + (_field(2, example(context)) if context else b"")


def write_records(path, records, compression=None):
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in records:
            writer.write(record)
    return str(path)


def example_lists(lists):
    """Each of `lists` as a serialised ELWC, with float features and labels."""
    names, widths = zip(*lists.schema.features, strict=True)
    spans = list(zip(names, np.cumsum(widths).tolist(), widths, strict=True))
    for query in range(len(lists)):
        features, labels = lists.batch([query])
        yield example_list(
            {name: row[end - width : end] for name, end, width in spans}
            | {lists.schema.label: label}
            for row, label in zip(features[0].tolist(), labels[0].tolist(), strict=True)
        )


def write_elwc(path, lists, compression=None):
    """Writes `lists` as TFRecords that TF-Ranking reads too, and returns the path."""
    return write_records(path, example_lists(lists), compression)


def _field(number, payload):
    size, length = len(payload), bytearray()
    while size >= 128:
        length.append(size % 128 + 128)
        size //= 128
    return bytes([number * 8 + 2, *length, size]) + payload
