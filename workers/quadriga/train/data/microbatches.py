"""Divides a step's microbatches among the devices."""

from dataclasses import dataclass

from quadriga.wire.jobs.spec import accumulation_rounds


@dataclass(frozen=True)
class Microbatching:
    """Each device accumulates `per_device` consecutive microbatches, or padding past the last."""

    microbatch_size: int
    microbatches: int
    devices: int
    deterministic: bool = False

    @property
    def per_device(self) -> int:
        return accumulation_rounds(self.microbatches, self.devices, self.deterministic)

    @property
    def has_padding(self) -> bool:
        return self.per_device * self.devices > self.microbatches

    @property
    def batch_size(self) -> int:
        return self.microbatch_size * self.microbatches

    def on_devices(self, devices: range) -> range:
        """The numbers of the microbatches on these devices, padding included."""
        return range(devices.start * self.per_device, devices.stop * self.per_device)
