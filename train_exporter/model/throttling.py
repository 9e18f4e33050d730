"""The reasons for which a GPU's clocks can be held down."""

# Each reason's bit in NVML's mask. The values are written out, since releases of pynvml differ in which they name.
THROTTLE_BITS = {
    "gpu_idle": 0x1,
    "applications_clocks": 0x2,
    "sw_power_cap": 0x4,
    "hw_slowdown": 0x8,
    "sync_boost": 0x10,
    "sw_thermal": 0x20,
    "hw_thermal": 0x40,
    "hw_power_brake": 0x80,
    "display_clocks": 0x100,
}
THROTTLE_REASONS = (*THROTTLE_BITS, "unknown")
SLOWDOWNS = ("hw_slowdown", "sw_thermal", "hw_thermal", "hw_power_brake")  # a power cap under load is normal
