"""The table of cases, and what they share."""

from tests.support.tflite_files import File

CASES = {}
ALL, NARROW = ("int8", "int16", "float32"), ("int8", "float32")


def case(dtypes, *kinds):
    """`dtypes` are the activations that TFLite Micro has for these operators."""

    def add(build):
        for kind in kinds or [build.__name__.upper()]:
            CASES.update({(kind, dtype): build for dtype in dtypes})
        return build

    return add


def write_case(kind, dtype, seed, folder, prefix="t"):
    f = File([seed, *kind.encode()], dtype, prefix)
    return f, f.save(CASES[kind, dtype](f, kind), folder)


def fused(f):
    return {"fusedActivationFunction": f.pick(0, 0, 1, 2, 3)}


def moved(f, kind, shape, result, *arguments, table=None, **options):
    x = f.input(shape)
    return f.add(kind, [x, *map(f.integers, arguments)], f.like(x, result), table, **options)
