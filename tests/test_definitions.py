"""From a symbol that the linker lacks to the file that defines it, against a real compiler."""

import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_forge.backends.cpu.compile import definitions

HEADER = """
#include <string>
namespace outer::inner {
struct Base { virtual ~Base(); virtual int run() const; };
struct Other { virtual int stop(); long size; };
struct Gemm : Other, Base { Gemm(int rows); int run() const override; static int count; int rows; };
struct Shape { bool operator<(const Shape&) const; Shape& operator=(int); };
template <class T, int N> struct Tile { T load(); };
template <class T> T merge(T);
std::string describe(const Gemm&);
}
"""
SOURCES = {
    "base": "using outer::inner::Base; Base::~Base() = default; int Base::run() const {throw;}",
    "gemm": (
        "using namespace outer::inner;\nGemm::Gemm(int r) : rows{r} {}\n"
        "int Gemm::run() const { return rows; }\nint outer::inner::Gemm::count = 2;"
    ),
    "shape": (
        "namespace outer { namespace inner { bool Shape::operator<(const Shape&) const "
        "{ return true; }\nShape& Shape::operator=(int) { return *this; } } }"
    ),
    "tile": (
        "namespace outer::inner { template <class T, int N> T Tile<T, N>::load() { return N; }\n"
        "template struct Tile<float, 4>; }"
    ),
    "merge": "namespace outer::inner { template <> int merge<int>(int x) { return x; } }",
    "describe": 'std::string outer::inner::describe(const Gemm&) { return "gemm"; }',
    "plain": 'extern "C" { int in_c(void) { return 0; } }\nconst char* names[] = {"a"};',
    "including": 'namespace outer::inner {\n#include "list.h"\n}',
    "user": "namespace outer::inner { std::string describe(const Gemm&); Gemm user() {throw;} }",
}


@pytest.mark.parametrize("name", SOURCES)
def test_the_first_guess_is_the_file_that_defines_a_symbol(name):
    Path("all.h").write_text(HEADER)
    Path("list.h").write_text('#include "body.h"')
    Path("body.h").write_text("int in_a_header() { return 1; }")
    for each, text in SOURCES.items():
        Path(f"{each}.cpp").write_text(f'#include "all.h"\n{text}\n')
    subprocess.run(["g++", "-std=c++17", "-O1", "-c", f"{name}.cpp"], check=True)
    listed = subprocess.check_output(["nm", "--defined-only", "-g", f"{name}.o"], text=True)
    rows = [line.split()[1:] for line in listed.splitlines()]
    symbols = [s for kind, s in rows if kind in "TDB" or name in s.lower()]
    index = definitions.Index({each: Path(f"{each}.cpp") for each in SOURCES})
    assert symbols
    for symbol in symbols:
        first, *_, last = index.guesses([symbol])
        assert (symbol, first, last) == (symbol, {name}, set(SOURCES))


def test_a_name_that_a_macro_ends_is_found_before_every_file_is_tried():
    Path("tracing.c").write_text("#define POINTER(name) name##_ptr_3\nint POINTER(trace_begin);")
    Path("other.c").write_text("int trace;")
    index = definitions.Index({each: Path(f"{each}.c") for each in ("tracing", "other")})
    assert next(filter(None, index.guesses(["trace_begin_ptr_3"]))) == {"tracing"}


@given(st.lists(st.from_regex(r"[a-z_][a-z_0-9]{0,12}", fullmatch=True), min_size=2, max_size=5))
def test_the_names_of_a_symbol_are_read(names):
    nested = "".join(f"{len(name)}{name}" for name in names)
    for symbol in (f"_ZN{nested}Ev", f"_ZNK{nested}ILi4EE3getEv", f"_ZTVN{nested}E"):
        assert definitions.names_in(symbol) == tuple(names)


@given(st.text("_ZNTVhn019aE"))
def test_any_symbol_has_a_name(symbol):
    assert definitions.names_in(symbol)
