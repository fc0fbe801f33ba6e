//! Memory, launches and graphs on each kind of device.
