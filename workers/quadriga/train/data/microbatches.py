"""Which device computes which microbatch."""

from dataclasses import dataclass

from quadriga.wire.jobs.spec import accumulation_rounds


@dataclass(frozen=True)
class Slots:
    """Each device takes `rounds` consecutive microbatches. The slots past the last are spare."""

    microbatch_size: int
    microbatches: int
    devices: int
    fixed_tree: bool = False

    @property
    def rounds(self) -> int:
        return accumulation_rounds(self.microbatches, self.devices, self.fixed_tree)

    @property
    def has_spare(self) -> bool:
        return self.rounds * self.devices > self.microbatches

    @property
    def batch_size(self) -> int:
        return self.microbatch_size * self.microbatches

    def on_devices(self, devices: range) -> range:
        """The slots of consecutive devices."""
        return range(devices.start * self.rounds, devices.stop * self.rounds)
