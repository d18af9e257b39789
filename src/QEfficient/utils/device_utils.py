"""Which device to run on."""

from QEfficient._target import choose_target


def get_available_device_id() -> list[int] | None:
    """The first card that the runtime lists, busy or not, or None. On other targets, `[0]`."""
    if choose_target() != "qaic":
        return [0]
    from qiln.targets.qaic.sdk import available_devices

    return list(available_devices())[:1] or None
