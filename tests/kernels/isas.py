import pytest

from baton_kernels.cpu import _native

every_isa = pytest.mark.parametrize("isa", _native.instruction_sets())
