import json
import shlex

import pytest
import typer
from typer.testing import CliRunner

from baton_agent.cli.simulate import simulate
from baton_agent.errors import BatonError
from baton_agent.membership import rules
from baton_agent.membership.effects import State
from baton_agent.membership.scenarios import SCENARIOS, booted
from baton_agent.membership.simulator import WAN

SEEDS = {"lossy": 8, "partition": 32, "incarnations": 24, "stall": 9, "death": 60, "traffic": 1}


def latest_news_wins(*_):
    return True


def incarnations_are_ignored(incarnation, state, known_incarnation, known_state):
    return rules.RANKS[state] > rules.RANKS[known_state]


def no_refutation_wins(incarnation, state, known_incarnation, known_state):
    return known_incarnation == 0 or rules.RANKS[state] > rules.RANKS[known_state]


def alive_wins_a_tie(incarnation, state, known_incarnation, known_state):
    return (incarnation, state is State.ALIVE) > (known_incarnation, known_state is State.ALIVE)


def run(*arguments):
    application = typer.Typer()
    application.command()(simulate)
    return CliRunner().invoke(application, arguments)


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_property_holds(name):
    for seed in range(SEEDS[name]):
        failed = [figure for figure in SCENARIOS[name].run(seed) if figure.failed]
        assert not failed, f"baton simulate --scenario {name} --seed {seed}"


@pytest.mark.parametrize(
    ("name", "broken_rule", "size"),
    [
        ("lossy", incarnations_are_ignored, None),
        ("partition", no_refutation_wins, None),
        ("incarnations", latest_news_wins, None),
        ("stall", no_refutation_wins, None),
        ("death", alive_wins_a_tie, None),
        ("traffic", latest_news_wins, 48),
    ],
)
def test_the_property_fails_when_the_precedence_rule_is_broken(monkeypatch, name, broken_rule, size):
    monkeypatch.setattr(rules, "supersedes", broken_rule)
    # The last figure, the size of probes, is not the property under test.
    assert any(figure.failed for seed in range(8) for figure in SCENARIOS[name].run(seed, size)[:-1])


def test_a_seed_replays_exactly_and_another_seed_differs():
    first, again, other = (booted(5, WAN, seed) for seed in (1, 1, 2))
    assert (first.changes, first.sent_bytes) == (again.changes, again.sent_bytes)
    assert first.changes != other.changes


def test_the_command_prints_the_worst_figure_of_its_seeds():
    result = run("--scenario", "death", "--seed", "4", "--seeds", "3", "--nodes", "4", "--json")
    (report,) = json.loads(result.stdout)["scenarios"]
    worst_s = max(SCENARIOS["death"].run(seed, 4)[0].value for seed in (4, 5, 6))
    assert (result.exit_code, report["runs"], report["failures"]) == (0, 3, [])
    assert report["worst"]["seconds until all know of the death"]["value"] == round(worst_s, 3)
    assert "2/2" in run("--scenario", "death", "--seeds", "2").stdout


@pytest.mark.parametrize(("broken_rule", "cause"), [(alive_wins_a_tie, "never, limit 10"), (None, "crashed")])
def test_a_failure_prints_the_command_that_replays_it(monkeypatch, broken_rule, cause):
    monkeypatch.setattr(rules, "supersedes", broken_rule)
    result = run("--scenario", "death", "--seeds", "2", "--nodes", "3")
    line = result.stderr.splitlines()[-1]
    assert result.exit_code != 0
    assert cause in line
    assert run(*shlex.split(line.split("baton simulate")[1])).stderr.splitlines()[-1] == line


def test_an_unknown_scenario_is_refused_with_the_choices():
    error = run("--scenario", "flood").exception
    assert isinstance(error, BatonError)
    assert "partition" in str(error)
