"""vast.ai's REST API. Every request may be sent twice, except the one that rents."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import IO, Any, Self

import httpx
from pydantic import BaseModel, ConfigDict, NonNegativeFloat, ValidationError

from baton_agent.cli.terminal import printable
from baton_agent.errors import BatonError
from baton_agent.mesh.addresses import Address
from baton_agent.rental.clock import Clock

DEFAULT_URL = "https://console.vast.ai"
ANSWER_S = 30.0
LARGEST_LOG_BYTES = 64 << 20
_AFTER_FAULTS_S = (1, 2, 4, 8)
# The provider wants up to 4.5 s between two requests of a kind.
_AFTER_THROTTLING_S = (1, 2, 5, 5, 5, 10, 10, 20)
_LOG_S = 20.0
_UNSENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout, httpx.ProxyError)


class ProviderError(BatonError):
    """Of a create, it means that nothing was rented, unless it is `Ambiguous`."""


class Refused(ProviderError):
    """This request was turned down, and another may not be."""


class Missing(Refused):
    """There is no such offer or instance."""


class Ambiguous(ProviderError):
    """The request may have taken effect."""


class Offer(BaseModel):
    """The names are the provider's. Prices are in dollars."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    id: int
    machine_id: int
    gpu_name: str
    num_gpus: int = 1
    gpu_ram: float  # of one card, in MB
    dph_total: NonNegativeFloat  # an hour, with the disk that the search named
    dph_base: NonNegativeFloat = 0  # an hour, without it
    storage_cost: NonNegativeFloat = 0  # a GB for a month
    inet_down_cost: NonNegativeFloat = 0  # a GB
    inet_up_cost: NonNegativeFloat = 0
    cuda_max_good: float | None = None
    compute_cap: int | None = None  # 750 for 7.5
    cpu_arch: str | None = None
    disk_space: float | None = None  # GB
    duration: float | None = None  # seconds until the host may take it back
    geolocation: str | None = None


class Instance(BaseModel):
    """A row also holds the container's environment, which is secret, and is dropped here."""

    model_config = ConfigDict(frozen=True)

    id: int
    label: str | None = None
    actual_status: str | None = None
    status_msg: str | None = None
    public_ipaddr: Any = None
    ports: Any = None
    ssh_host: Any = None
    ssh_port: Any = None

    @property
    def status(self) -> str:
        return one_line(self.actual_status or "created")

    @property
    def ssh_addresses(self) -> tuple[Address, ...]:
        """The direct one first, and then the provider's proxy."""
        pairs, found = [(self.ssh_host, self.ssh_port)], []
        with contextlib.suppress(LookupError, TypeError):
            pairs.insert(0, (self.public_ipaddr, self.ports["22/tcp"][0]["HostPort"]))
        for host, port in pairs:
            with contextlib.suppress(AttributeError, TypeError, ValueError):
                found.append(Address(host.strip().lower(), int(port)))
        return tuple(address for address in found if not address.host.startswith("-"))


def one_line(text: str, longest: int = 300) -> str:
    """So that another machine's words cannot pass for lines of ours."""
    return printable(" ".join(text.split())[:longest])


class Vast:
    """Any thread may call it."""

    def __init__(self, url: str, key: str, clock: Clock) -> None:
        self.url = url.rstrip("/")
        # Tells one key from another, and gives neither away.
        self.account = hashlib.sha256(f"{self.url} {key}".encode()).hexdigest()[:12]
        self._key = key
        self._clock = clock
        is_local = Address(httpx.URL(url).host, 0).is_loopback
        # The key is added to each request that may have it, and no redirection is followed.
        self._http = httpx.Client(timeout=ANSWER_S, trust_env=not is_local)

    @classmethod
    def from_environment(cls, clock: Clock) -> Self:
        key = os.environ.get("VAST_API_KEY", "").strip(" \t\r\n\"'\ufeff")
        if not re.fullmatch("[!-~]+", key):
            raise BatonError("Set VAST_API_KEY to the account's API key, which is one word on vast.ai's Keys page.")
        url = os.environ.get("VAST_URL", "").strip() or DEFAULT_URL
        if re.fullmatch(r"https?://[\w.:\[\]/-]+", url, re.ASCII):
            with contextlib.suppress(ValueError, httpx.InvalidURL):
                return cls(url, key, clock)
        raise BatonError(f"VAST_URL must be an address like {DEFAULT_URL}, and any proxy's an http:// one.")

    def is_key_in(self, text: str) -> bool:
        return self._key in text

    def offers(self, filters: Mapping[str, Any]) -> list[Offer]:
        """One that does not state its price and its card is left out."""
        found = []
        for row in _rows(self._ask("POST", "/api/v0/bundles/", filters), "offers"):
            with contextlib.suppress(ValidationError):
                found.append(Offer.model_validate(row))
        return found

    def create(self, offer: int, order: Mapping[str, Any]) -> int:
        """The new instance's id."""
        answer = self._ask("PUT", f"/api/v0/asks/{offer}/", order, is_repeatable=False)
        if type(identifier := answer.get("new_contract")) is not int:
            raise Ambiguous("vast.ai's answer names no instance.")
        return identifier

    def instances(self, labels: Collection[str]) -> list[Instance]:
        """Those with these labels, from a listing that was read to its end."""
        rows = {row.get("id"): row for row in self._every_row() if str(row.get("label")) in labels}
        return [_instance(row) for row in rows.values()]

    def instance(self, identifier: int) -> Instance | None:
        with contextlib.suppress(Missing):
            if row := self._ask("GET", f"/api/v0/instances/{identifier}/").get("instances"):
                return _instance(row)
        return None

    def admit(self, identifier: int, public_key: str) -> None:
        self._ask("POST", f"/api/v0/instances/{identifier}/ssh/", {"ssh_key": public_key})

    def destroy(self, identifier: int) -> bool:
        """Whether there was such an instance."""
        with contextlib.suppress(Missing):
            self._ask("DELETE", f"/api/v0/instances/{identifier}/", {})
            return True
        return False

    def copy_log(self, identifier: int, file: IO[bytes], *, of_host: bool) -> None:
        """The container's output, or what the host logged in starting it. The host uploads it when asked."""
        order = {"tail": "20000"} | ({"daemon_logs": "true"} if of_host else {})
        url = str(self._ask("PUT", f"/api/v0/instances/request_logs/{identifier}/", order).get("result_url"))
        if not url.startswith(("https://", self.url.partition("//")[0] + "//")):
            raise ProviderError("vast.ai gave no address for the log.")
        until_s = self._clock.now_s() + _LOG_S
        try:
            while self._clock.now_s() < until_s:
                self._clock.sleep(0.5)
                with self._http.stream("GET", url) as answer:
                    if answer.is_success:
                        for chunk in answer.iter_bytes():
                            file.write(chunk)
                            if file.tell() >= LARGEST_LOG_BYTES or self._clock.now_s() > until_s + ANSWER_S:
                                break
                        return
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise ProviderError(f"The log could not be fetched: {self._quoted(repr(error))}.") from None
        raise ProviderError(f"The host did not send the log within {_LOG_S:g} s.")

    def _every_row(self) -> Iterator[dict[str, Any]]:
        query = {"limit": "25", "order_by": json.dumps([{"col": "id", "dir": "asc"}])}
        tokens = set()
        while True:
            page = self._ask("GET", f"/api/v1/instances/?{httpx.QueryParams(query)}")
            yield from _rows(page, "instances")
            if not page.get("next_token"):
                return
            if (token := str(page["next_token"])) in tokens:
                raise ProviderError("vast.ai's list of instances goes round in a circle. Try again later.")
            tokens.add(token)
            query["after_token"] = token

    def _ask(
        self, method: str, path: str, body: Mapping[str, Any] | None = None, *, is_repeatable: bool = True
    ) -> dict[str, Any]:
        faults, throttlings = iter(_AFTER_FAULTS_S), iter(_AFTER_THROTTLING_S)
        headers = {"Authorization": f"Bearer {self._key}"}
        while True:
            try:
                answer = self._http.request(method, self.url + path, json=body, headers=headers)
            except httpx.HTTPError as error:
                kind, pauses = ProviderError if isinstance(error, _UNSENT) else Ambiguous, faults
                failure = kind(f"{self.url} does not answer ({self._quoted(repr(error))}). Check the network.")
            else:
                fields = _fields(answer)
                # A create that could not be started at once says that it failed, and names an instance that bills.
                if answer.is_success and fields and (fields.get("success", True) or fields.get("new_contract")):
                    return fields
                failure, pauses = self._failure(answer, fields), faults
                if answer.status_code == 429 and fields.get("error") != "search_quota_exceeded":
                    pauses = throttlings
                elif not isinstance(failure, Ambiguous):
                    raise failure
            if (isinstance(failure, Ambiguous) and not is_repeatable) or (pause_s := next(pauses, None)) is None:
                raise failure
            self._clock.sleep(pause_s)

    def _failure(self, answer: httpx.Response, fields: dict[str, Any]) -> ProviderError:
        status = answer.status_code
        words = [str(fields[name]) for name in ("error", "msg", "message", "detail") if fields.get(name)]
        said = f'vast.ai answered {status}, "{self._quoted(": ".join(words) or answer.text)}".'
        if status >= 500 or status == 408 or (answer.is_success and not fields):
            return Ambiguous(said)
        if status in (401, 403) or fields.get("error") == "auth_error":
            return ProviderError(f"{said} Check VAST_API_KEY, and that key's permissions.")
        if "insufficient_credit" in said:
            return ProviderError(f"{said} Add credit to the account.")
        if status == 429:
            is_quota = fields.get("error") == "search_quota_exceeded"
            return ProviderError(f"{said} Try again {'after midnight, UTC' if is_quota else 'in a minute'}.")
        return Missing(said) if status in (404, 410) or "no_such_ask" in said else Refused(said)

    def _quoted(self, text: str) -> str:
        """A server or a proxy may repeat what it was sent: the key, or a container's settings."""
        return one_line(re.sub(r"[A-Za-z0-9+/]{60,}", "...", text.replace(self._key, "[the key]")))


def _fields(answer: httpx.Response) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(fields := answer.json(), dict):
            return fields
    return {}


def _rows(answer: dict[str, Any], name: str) -> list[dict[str, Any]]:
    """An answer of another shape must never be read as an empty list."""
    rows = answer.get(name)
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise ProviderError(f"vast.ai's answer has no list of {name}. Check VAST_URL.")
    return rows


def _instance(row: object) -> Instance:
    try:
        return Instance.model_validate(row)
    except ValidationError:
        raise ProviderError("vast.ai describes an instance in a way that this Baton cannot read.") from None
