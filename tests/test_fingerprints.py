"""A fingerprint follows the code, and not its comments or its layout."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import tiny_vllm

from vllm_forge.sources import code, fingerprints

NAMES = st.from_regex(r"[a-z]{1,6}_[0-9]", fullmatch=True)
DEFINITIONS = (
    "static int {} ( int x ) {{ int local = 1 ; return x + local ; }}",
    "namespace {{ template < typename T , int N = 4 > struct {} final : Base < T > {{ }} ; }}",
    "constexpr int {} = compute ( 3 ) ;",
    "namespace a :: b {{ using {} = std :: pair < int , float > ; }}",
    'extern "C" {{ float {} [ ] = {{ 1\'000 , 2 }} ; }}',
    "enum class {} : int {{ first , second }} ;",
    "template < > __attribute__ ( ( cold ) ) std :: vector < T > {} < T > ( ) {{ return '}}' ; }}",
)
GAPS = st.sampled_from([" ", "\t", "\n", " // int no(); {\n", ' /* } "\n */ ', " \\\n "])


@given(st.dictionaries(NAMES, st.sampled_from(DEFINITIONS)), st.data())
def test_cxx_has_the_same_definitions_in_any_layout(forms, choices):
    plain = " ".join(form.format(name) for name, form in forms.items())
    spread = "".join(word + choices.draw(GAPS) for word in plain.split())
    found = code.definitions("a.h", spread)
    assert found == code.definitions("a.h", plain)
    assert [each.name for each in found] == list(forms)


@given(
    st.lists(st.sampled_from([*"ab{}()<>;:=,#\n", "struct", "namespace", "#if x\n", "#endif\n"]))
)
def test_no_text_hides_the_definition_after_it(words):
    text = " ".join(words) + "\n;\nint last = 1;"
    held = {token for each in code.definitions("a.h", text) for token in each.tokens}
    assert "last" in held


@pytest.mark.parametrize(
    ("file", "first", "second", "is_same"),
    [
        ("a.h", "int a = b - -c;", "int a = b-- c;", False),
        ("a.h", 'auto a = "x // y";', 'auto a = "x //  y";', False),
        ("a.h", 'auto a = R"(x " /* y)";', 'auto a = R"(x " /* z)";', False),
        ("a.h", "#define F(x) x", "#define F (x) x", False),
        ("a.h", "#define A 1\nb;", "#define A 1 b;", False),
        ("a.h", "#define F(x) x+1", "  # define   F(x) \\\n x + 1 // why", True),
        ("a.py", "if a:\n  b\nc", "if a:\n  b\n  c", False),
        ("a.py", "a = (1,)", "a = (1)", False),
        ("a.py", "a = 1", "a = 1.0", False),
        ("a.py", "f(a, 'b')", 'f(\n  (a),  # why\n  "b",\n)', True),
        ("a.py", "def f():\n  'Doc.'\n  a", "def f(): a", True),
        ("a.py", "def f(:", "def g(:", False),
        ("a.cmake", 'set(A "# x")', 'set(A "# y")', False),
        ("a.cmake", "set(A b)", "set(\n  A # why\n  b)", True),
    ],
)
def test_only_layout_is_ignored(file, first, second, is_same):
    assert (code.tokens(file, first) == code.tokens(file, second)) == is_same


def test_a_python_fingerprint_is_the_same_under_every_python():
    text = (
        "class C:\n  async def f(self, a=1, /, *b) -> int:\n    return f'{a:{b}}é' if a else ...\n"
    )
    assert fingerprints.of(code.tokens("a.py", text)) == "6da60f9b92e54cb1"


def test_calls_are_followed_across_languages_and_no_further():
    files = {
        "a.py": "import ops\nimport unused\ndef root(): ops.wrapper()\ndef other(): pass\n",
        "ops.py": "def wrapper(): torch.ops.kernel()\n",
        "k.cpp": "struct V { V() {} void save() {} void unused() {} };\n"
        "#if FAST\nvoid kernel() { V().save(); }\n#endif\nvoid other() {}\n",
    }

    def reached(old="", new=""):
        tiny_vllm.write(Path(), {name: text.replace(old, new) for name, text in files.items()})
        return fingerprints.Reader(Path()).reached(["a.py::root"], ["*.py", "*.cpp"])

    before = reached()
    assert sorted(before) == [
        "a.py::ops",
        "a.py::root",
        "k.cpp::V",
        "k.cpp::kernel",
        "ops.py::wrapper",
    ]
    assert reached("unused", "spare") == reached("other", "another") == before
    assert before not in (reached("FAST", "SLOW"), reached("V() {}", "V() { f(); }"))
