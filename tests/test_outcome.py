import pytest

from vllm_forge.cli import outcome
from vllm_forge.diagnose import Finding, rules
from vllm_forge.errors import BuildError


def test_a_likely_cause_is_shown_by_its_own_rules_level(capsys):
    for rule in rules.load().rules:
        report = {"findings": [Finding(rule, "").describe()]}
        with pytest.raises(SystemExit):
            outcome.fail(BuildError("It failed.", "Mend it.", report=report), as_json=False)
        assert (rule.cause in capsys.readouterr().err) == (rule.level == "cause"), rule.kind
