"""The planned buffers of a running program."""

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.model.memory_format import inverse
from mcu_simulators.pte.program import LoadedPte, Slot, require


class Memory:
    """Whatever the file does not initialise holds noise, as it may on a device."""

    def __init__(self, program: LoadedPte) -> None:
        self._noise = np.random.default_rng(0)
        buffers = {index: self._garbage(size) for index, size in program.buffer_bytes.items()}
        self._bytes: dict[int, Array] = {}
        for slot in program.slots:
            if slot.place:
                buffer, offset = slot.place
                self._bytes[slot.index] = buffers[buffer][offset : offset + slot.nbytes]
                if slot.data is not None:
                    self._bytes[slot.index][:] = np.frombuffer(slot.data, np.uint8)
            elif slot.data is not None:
                self._bytes[slot.index] = np.frombuffer(slot.data, np.uint8)
            elif not slot.nbytes or slot in program.inputs or slot in program.outputs:
                self._bytes[slot.index] = self._garbage(slot.nbytes)  # the caller's own buffer

    def _garbage(self, count: int) -> Array:
        return self._noise.integers(0, 256, count, np.uint8)

    def _storage(self, slot: Slot) -> Array:
        require(slot.index in self._bytes, f"tensor {slot.index} has no memory")
        return self._bytes[slot.index]

    def read(self, slot: Slot) -> Array:
        """A physical copy."""
        return self._storage(slot).copy().view(slot.dtype).reshape(slot.shape)

    def read_logical(self, slot: Slot) -> Array:
        return self.read(slot).transpose(inverse(slot.dim_order))

    def write(self, slot: Slot, physical: Array) -> None:
        storage = self._storage(slot)
        require(storage.flags.writeable, f"tensor {slot.index} is a constant, and is written")
        require(
            (physical.dtype.name, physical.nbytes) == (slot.dtype, slot.nbytes),
            f"the result is {physical.dtype.name}{list(physical.shape)}, "
            f"but its tensor is {slot.dtype}{list(slot.shape)}",
        )
        storage[:] = np.frombuffer(physical.tobytes(), np.uint8)

    def write_logical(self, slot: Slot, logical: Array) -> None:
        require(
            logical.shape == slot.sizes,
            f"the result has shape {list(logical.shape)}, but its tensor has {list(slot.sizes)}",
        )
        self.write(slot, logical.transpose(slot.dim_order))

    def scramble(self, slot: Slot) -> None:
        """Stands for whatever a kernel leaves in its scratch memory."""
        self._storage(slot)[:] = self._garbage(slot.nbytes)

    def alias(self, view: Slot, base: Slot) -> None:
        same = (view.dtype, view.nbytes) == (base.dtype, base.nbytes)
        require(same, "a view must keep the dtype and size")
        self._bytes[view.index] = self._storage(base)
