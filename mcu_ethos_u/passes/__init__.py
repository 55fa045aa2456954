"""The backend's passes on the integer graph, in the order in which they run."""

from mcu_ethos_u.passes.arithmetic import RoundElementwise, RoundWideProducts, SplitPrelus
from mcu_ethos_u.passes.convolutions import (
    FoldStrides,
    SplitTransposedConvolutions,
    UngroupConvolutions,
)
from mcu_ethos_u.passes.movement import MultiplyShuffles, SliceConstantGathers
from mcu_ethos_u.passes.normalization import ExpandNormalizations
from mcu_ethos_u.passes.pools import ShortenPoolStrides
from mcu_ethos_u.passes.powers import ExpandPowers
from mcu_ethos_u.passes.recurrent import UnrollRecurrentLayers
from mcu_ethos_u.passes.resampling import ExpandResampling

PASSES = (
    RoundElementwise(),
    RoundWideProducts(),
    ExpandNormalizations(),
    ExpandPowers(),
    UnrollRecurrentLayers(),
    ExpandResampling(),
    SplitPrelus(),
    SplitTransposedConvolutions(),
    UngroupConvolutions(),
    FoldStrides(),
    ShortenPoolStrides(),
    SliceConstantGathers(),
    MultiplyShuffles(),
)
