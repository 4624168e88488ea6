"""X.509 certificates, from two authorities.

Link certificates admit a connection to the mesh and nothing more: the roster decides who is heard. They never expire,
so no clock can split a cluster, and a revoked node or a stale invite can still be told why it is refused.

API certificates have an authority of their own, so that a client which trusts it trusts no link certificate. They use
P-256, since browsers refuse Ed25519. They and their authority expire: see `rollover`.
"""

import ssl
from collections.abc import Iterable
from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from baton_agent.mesh.addresses import as_ip
from baton_agent.mesh.keys import Key

type PrivateKey = Ed25519PrivateKey | ec.EllipticCurvePrivateKey
type PublicKey = Ed25519PublicKey | ec.EllipticCurvePublicKey

_DAWN = datetime(1970, 1, 1, tzinfo=UTC)
_NEVER = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)
_DER = serialization.Encoding.DER


def link_key(key: Key) -> Ed25519PrivateKey:
    return Ed25519PrivateKey.from_private_bytes(key.seed)


def api_key(key: Key) -> ec.EllipticCurvePrivateKey:
    """Derived, so that one seed is a node's whole secret. 31 bytes always lie below the curve's order."""
    secret = hashes.Hash(hashes.SHA256())
    secret.update(b"baton api key" + key.seed)
    return ec.derive_private_key(1 + int.from_bytes(secret.finalize()[:31]), ec.SECP256R1())


def api_point(key: Key) -> bytes:
    return (
        api_key(key).public_key().public_bytes(serialization.Encoding.X962, serialization.PublicFormat.CompressedPoint)
    )


def api_public_key(point: bytes) -> ec.EllipticCurvePublicKey:
    return ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), point)


def link_authority(authority: Key) -> bytes:
    key = link_key(authority)
    return _signed(_authority_draft(authority.id, authority.id, key.public_key(), _NEVER, successors=0), key)


def api_authority(authority: Key, until_s: float) -> bytes:
    return api_successor(authority, authority, until_s)


def api_successor(authority: Key, successor: Key, until_s: float) -> bytes:
    """Makes a client that trusts `authority` trust what `successor` signs."""
    signer, until = api_key(authority), datetime.fromtimestamp(until_s, UTC)
    draft = _authority_draft(
        _api_issuer(authority), _api_issuer(successor), api_key(successor).public_key(), until, successors=None
    ).add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False)
    return _signed(draft, signer)


def for_link(authority: Key, name: str, public: bytes, hosts: Iterable[str]) -> bytes:
    draft = _draft(authority.id, name, Ed25519PublicKey.from_public_bytes(public), _NEVER, hosts)
    return _signed(draft, link_key(authority))


def for_api(authority: Key, name: str, point: bytes, hosts: Iterable[str], until_s: float) -> bytes:
    signer = api_key(authority)
    draft = (
        _draft(_api_issuer(authority), name, api_public_key(point), datetime.fromtimestamp(until_s, UTC), hosts)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
    )
    return _signed(draft, signer)


def public_key(link_certificate: bytes) -> bytes:
    public = x509.load_der_x509_certificate(link_certificate).public_key()
    return public.public_bytes(serialization.Encoding.Raw, serialization.PublicFormat.Raw)


def expiry_s(certificate: bytes) -> float:
    return x509.load_der_x509_certificate(certificate).not_valid_after_utc.timestamp()


def is_api_authority(certificate: bytes, identifier: str) -> bool:
    """Whether it is that of the key with this id."""
    return x509.load_der_x509_certificate(certificate).subject.rfc4514_string().endswith(identifier)


def certificate_pem(certificate: bytes) -> bytes:
    return ssl.DER_cert_to_PEM_cert(certificate).encode()


def key_pem(key: PrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def _api_issuer(authority: Key) -> str:
    return f"Baton cluster {authority.id}"


def _draft(issuer: str, name: str, public: PublicKey, until: datetime, hosts: Iterable[str]) -> x509.CertificateBuilder:
    draft = x509.CertificateBuilder(
        issuer_name=x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, issuer)]),
        subject_name=x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)]),
        public_key=public,
        serial_number=x509.random_serial_number(),
        not_valid_before=_DAWN,
        not_valid_after=until,
    )
    names = [x509.IPAddress(ip) if (ip := as_ip(host)) else x509.DNSName(host) for host in hosts]
    return draft.add_extension(x509.SubjectAlternativeName(names), critical=False) if names else draft


def _authority_draft(
    issuer: str, name: str, public: PublicKey, until: datetime, *, successors: int | None
) -> x509.CertificateBuilder:
    usage = x509.KeyUsage(
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=True,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        _draft(issuer, name, public, until, ())
        .add_extension(x509.BasicConstraints(ca=True, path_length=successors), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)
    )


def _signed(draft: x509.CertificateBuilder, key: PrivateKey) -> bytes:
    return draft.sign(key, None if isinstance(key, Ed25519PrivateKey) else hashes.SHA256()).public_bytes(_DER)
