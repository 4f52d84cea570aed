"""Rust's symbols and backtraces. The samples are from rustc 1.95."""

import pytest

from ipytriage.common.rust import demangle
from ipytriage.parsing import read

from .pastes import places

pytestmark = pytest.mark.quick

SYMBOLS = {
    "_ZN1m5tiles13gr$uf6$$udf$e17h5f2789db9a835eddE": "m::tiles::größe",
    "__ZN1m5tiles4Load4dflt17h4479c2e430eef80bE.llvm.123": "m::tiles::Load::dflt",
    "_ZN59_$LT$m..tiles..Cache$LT$T$GT$$u20$as$u20$m..tiles..Load$GT$4load28_$u7b$$u7b$closure$u7d$$u7d$"
    "17h2da331ecd3bcbe1aE": "<m::tiles::Cache<T> as m::tiles::Load>::load::{{closure}}",
    "m::tiles::Cache$LT$T$GT$::get::h7560429835f6ae3f": "m::tiles::Cache<T>::get",
    "_RINvNtCsgEmfK2I1SDS_4core3ptr13drop_in_placeINtNtCskK7mfDs1mzF_1m5tiles5CachehEEBL_": "core::ptr::drop_in_place",
    "_RINvNtCskK7mfDs1mzF_1m5tilesu9gre_6ka8iKj3_EB4_": "m::tiles::größe",
    "_RNvMNtCskK7mfDs1mzF_1m5tilesINtB2_5CachehE3getB4_": "<m::tiles::Cache>::get",
    "_RNCNvXs_NtCskK7mfDs1mzF_1m5tilesINtB6_5CachehENtB6_4Load4load0B8_": (
        "<m::tiles::Cache as m::tiles::Load>::load::{closure#0}"
    ),
}


@pytest.mark.parametrize("symbol", SYMBOLS)
def test_a_symbol_in_a_paste(symbol):
    for text in (
        f"#0  0x00007f10aa101000 in {symbol} () from /env/m.so",
        f"m.so({symbol}+0x1f)[0x7f10aa101000]",
    ):
        assert places(read(text).culprit) == [SYMBOLS[symbol]]


@pytest.mark.parametrize(
    "symbol",
    ["_ZN4shop3payEi", "RMSNorm", "RC4_set_key", "_RNvC5tiles9get", "_RNvB_3get", "_R" + "Nv" * 9000],
    ids=lambda symbol: symbol[:20],
)
def test_other_and_broken_symbols_are_left_alone(symbol):
    assert demangle(symbol) is None


SHORT = """\
stack backtrace:
   0: rust_begin_unwind
             at /rustc/5980/library/std/src/panicking.rs:689:5
   1: <m::tiles::Cache<T> as m::tiles::Load>::load::{{closure}}
             at ./m.rs:4:80
   2: m::main
   3: <unknown>
   4: main
note: Some details are omitted, run with `RUST_BACKTRACE=full` for a verbose backtrace.
"""
FULL = """\
stack backtrace:
   0:     0x563e545c24ea - std[e28293b1aa0f68bd]::backtrace_rs::backtrace::libunwind::trace
                               at /rustc/5980/library/std/src/../../backtrace/src/backtrace/libunwind.rs:117:9
   1:     0x563e545a4b59 - std[e28293b1aa0f68bd]::sys::backtrace::__rust_end_short_backtrace::<fn(), !>
                               at /rustc/5980/library/std/src/sys/backtrace.rs:182:18
   2:     0x563e54594b6a - <m[f19dcfa532266295]::tiles::Cache<u8>>::get
                               at /src/m.rs:3:78
   3:     0x563e54594a18 - m::main::h0123456789abcdef
   4:                0x0 - <unknown>
"""


@pytest.mark.parametrize(("prefix", "rank"), [("", None), ("7: ", 7), ("[rank7]: ", 7)])
def test_backtraces(prefix, rank):
    (short,), (full,) = (
        read("".join(prefix + line for line in text.splitlines(keepends=True))).threads
        for text in (SHORT, FULL)
    )
    closure = "<m::tiles::Cache<T> as m::tiles::Load>::load::{{closure}}@4"
    assert places(short) == ["rust_begin_unwind@689", closure, "m::main", None, "main"]
    assert places(full) == ["<m::tiles::Cache<u8>>::get@3", "m::main", None]
    assert (short.rank, full.rank, full.frames[0].file) == (rank, rank, "/src/m.rs")
