"""Asks the kernel libraries for each operator's kernel."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from mcu_core.codegen.portable import portable_kernel
from mcu_core.ir import Op
from mcu_core.stages.kernels import Kernel, KernelContext, KernelLibrary


@dataclass(frozen=True, eq=False, kw_only=True)
class Offloaded(Op):
    """Operators that a backend has compiled for an accelerator. They bring their own kernel."""

    @abstractmethod
    def kernel(self, context: KernelContext) -> Kernel: ...


@dataclass(frozen=True, eq=False)
class Choice:
    """An operator's portable kernel, and a library's if one offers it.

    The preprocessor picks between them, so the memory plan must suit both.
    """

    portable: Kernel
    library: KernelLibrary | None = None
    tuned: Kernel | None = None

    @property
    def preferred(self) -> Kernel:
        return self.tuned or self.portable

    @property
    def scratch_bytes(self) -> int:
        return max(self.portable.scratch_bytes, self.preferred.scratch_bytes)

    @property
    def overread(self) -> int:
        return self.preferred.overread

    @property
    def overlap(self) -> dict[int, int]:
        return {
            index: max(lead, self.portable.overlap[index], 0)
            for index, lead in self.preferred.overlap.items()
            if index in self.portable.overlap
        }


class Selector:
    """Chooses kernels, and asks about each operator only once."""

    def __init__(self, libraries: Sequence[KernelLibrary], context: KernelContext) -> None:
        self.libraries = libraries
        self.context = context
        self._chosen: dict[Op, Choice] = {}

    def choose(self, op: Op) -> Choice:
        if op not in self._chosen:
            self._chosen[op] = self._ask(op)
        return self._chosen[op]

    def _ask(self, op: Op) -> Choice:
        if isinstance(op, Offloaded):
            return Choice(op.kernel(self.context))
        portable = portable_kernel(op, self.context)
        for library in self.libraries:
            if (kernel := library.select(op, self.context)) is not None:
                return Choice(portable, library, kernel)
        return Choice(portable)
