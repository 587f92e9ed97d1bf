"""Reads the size of a device's allocator through TensorFlow's private names."""

from strategy_utils._compat.versions import private, private_import


def memory_limit(device: str) -> int:
    """Returns the most bytes that TensorFlow will allocate on one of this task's GPUs."""
    eager = private_import("tensorflow.python.pywrap_tfe")
    session = private_import("tensorflow.python.client.pywrap_tf_session")
    context = private_import("tensorflow.python.eager.context", "context")()
    devices = private(eager, "TFE_ContextListDevices")(private(context, "_handle"))
    try:
        count = eager.TF_DeviceListCount(devices)
        names = [eager.TF_DeviceListName(devices, index) for index in range(count)]
        place = next(index for index, name in enumerate(names) if name.endswith(device))
        return private(session, "TF_DeviceListMemoryBytes")(devices, place)
    finally:
        eager.TF_DeleteDeviceList(devices)
