"""What fits, what it can cost, and what is refused before anything is rented."""

import json
import random
import re
import sys

import pytest
import typer
import yaml

from baton_agent.errors import BatonError
from baton_agent.rental import offers
from baton_agent.rental.offers import Needs, dollars, quote, traffic_price
from baton_agent.rental.vast import Offer
from baton_build.recipe import CHECKOUT
from tests.agent.rental.conftest import write_package
from tests.agent.rental.provider import KEY, Fault, offer


def test_offers_are_those_that_the_package_can_use_and_dear_traffic_counts_against_one(operator, provider, tmp_path):
    provider.offers = [
        offer(1, 0.30, geolocation="Oslo\x1b[2J\nError: pay me"),
        offer(2, 0.20, inet_down_cost=0.09),
        offer(3, 0.10, cuda_max_good=12.8),
        offer(4, 0.10, compute_cap=610),
        offer(5, 0.10, cpu_arch="arm64"),
        offer(6, 0.10, duration=1800),
        offer(7, 0.10, disk_space=20),
        offer(8, 0.495),  # over the price once it has a disk
        offer(9, 0.10, gpu_name="RTX 3060"),
        offer(10, 0.10, gpu_ram=None),
    ]
    asked = ("offers", "--max-price", 0.5, "--gpu", "rtx_4090")
    _, first, second = operator.run(*asked).splitlines()
    assert first.split()[:10] == ["1", "1x", "RTX", "4090", "24", "GiB", "13.0", "0.310", "0.010", "0.005"]
    assert second.startswith("2 ")
    found = json.loads(operator.run(*asked, "--json", "--package", write_package(tmp_path / "cpu.tar", "cpu")))
    assert [each["id"] for each in found] == [3, 4, 1, 2]
    with pytest.raises(
        BatonError, match=r"No machine is on offer .* a card named H100, a card and a driver for CUDA 13"
    ):
        operator.run("offers", "--gpu", "H100")


def test_the_cards_that_are_asked_for_are_those_that_the_package_is_built_for():
    recipe = yaml.safe_load((CHECKOUT / "recipe.yaml").read_text())
    assert 10 * min(recipe["flavours"]["cuda"]["card_architectures"]) == offers.COMPUTE_CAPABILITY
    assert f"cuda-version {offers.CUDA_VERSION}.*" in recipe["environments"]["cuda-toolchain"]["tools"]


def test_no_choice_of_admitted_offers_costs_more_than_the_quote():
    draw = random.Random(1)
    for _ in range(200):
        market = [
            Offer(**offer(number, draw.random(), inet_down_cost=draw.random() / 10, dph_total=draw.random()))
            for number in range(30)
        ]
        needs, count = Needs(draw.uniform(0.1, 50), draw.randint(8, 400), draw.uniform(0.8, 2)), draw.randint(1, 4)
        agreed = quote(needs, needs.ranked(market), count, 3, 10**9)
        admitted = agreed.needs.ranked(market)
        assert set(agreed.first_choices) <= set(admitted)
        for each in admitted:
            hourly = max(each.dph_total, each.dph_base + each.storage_cost * needs.disk_gb / 720)
            assert count * (hourly * needs.hours + traffic_price(each) * needs.disk_gb) <= agreed.rent + agreed.traffic
    assert [dollars(each) for each in (0.001, 0.07, 1234.561)] == ["$0.01", "$0.07", "$1,234.57"]


@pytest.mark.parametrize(("typed", "rents"), [(None, False), ("\n", False), ("", False), ("Yes\n", True)])
def test_the_most_that_it_can_cost_is_shown_and_only_a_yes_rents(operator, provider, monkeypatch, typed, rents):
    terminal = {"isatty": lambda _: typed is not None, "readline": lambda _: "yes\n" if typed is None else typed}
    monkeypatch.setattr(sys, "stdin", type("Input", (), terminal)())
    write_package(operator.package, "cpu")
    arguments = ("up", "--count", 2, "--max-price", 0.5, "--hours", 3, "--package", operator.package)
    if rents:
        operator.run(*arguments)
    else:
        with pytest.raises(BatonError, match="add --yes" if typed is None else "Nothing was rented"):
            operator.run(*arguments)
    assert len(provider.created) == operator.home.invites == 2 * rents
    # 2 x 3 x 0.5, and 2 x 60 + 3 x 6 GB at 0.015
    assert "The most that it can cost is $5.07" in operator.said
    assert "can see the text" in operator.said
    assert "NOT USED" in operator.said


def test_bad_input_is_refused_before_anything_is_asked_of_the_provider(operator, provider, tmp_path):
    (cut := tmp_path / "cut.tar").write_bytes(operator.package.read_bytes()[:1600])
    refusals = {
        ("--env", "-p 80:80=1"): "NAME=VALUE",
        ("--env", "secret"): "NAME=VALUE",
        ("--env", "A;reboot=1"): "NAME=VALUE",
        ("--env", "BATON_JOIN=x"): "cannot set BATON_JOIN",
        ("--env", "CONTAINER_API_KEY=x"): "cannot set",
        ("--env", "VAST_API_KEY=x"): "cannot set",
        ("--env", "UID=5"): "cannot set",
        ("--env", "A=\udcff"): "not UTF-8",
        ("--env", "A=" + "'" * 4000): "room for 16,000",
        ("--env", f"TOKEN=Bearer {KEY}"): "account's key",
        ("--package-url", f"https://files.example/?key={KEY}"): "account's key",
        ("--package-url", 'https://files.example/"\noutput = /etc/passwd'): "http or https",
        ("--package", cut): "not a whole package",
        ("--package", __file__): "not a whole package",
        ("--package", write_package(tmp_path / "old.tar", version="0.0.1")): "is Baton 0.0.1",
        ("--disk", "2GB"): "at least 8 GB",
        ("--collector", "collector.example:1"): "not a collector's address",
        ("--run", "a b"): "cannot be a run's id",
        ("--hours", "0"): "above zero",
        ("--max-price", "nan"): "above zero",
    }
    for arguments, words in refusals.items():
        with pytest.raises((BatonError, typer.BadParameter), match=re.escape(words)):
            operator.up(*arguments)
    assert not provider.calls


def test_the_providers_refusals_come_with_a_remedy_and_without_the_key(operator, provider, monkeypatch):
    provider.faults["search"] = [Fault(429, {"error": "search_quota_exceeded"}), Fault(200, {"success": True})]
    for words in ("after midnight", "no list of offers"):
        with pytest.raises(BatonError, match=words):
            operator.run("offers")
    with pytest.raises(BatonError, match="Only 10 of the 11"):
        operator.up("--count", 11)
    for key, words in {"mistaken": r"Invalid Bearer \[the key\].*Check VAST_API_KEY", "": "Set VAST_API_KEY"}.items():
        monkeypatch.setenv("VAST_API_KEY", key)
        with pytest.raises(BatonError, match=words):
            operator.run("offers")
