"""Certificates for tests of TLS."""

import datetime
import ipaddress
from types import SimpleNamespace

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def issue(folder, name, hosts=(), *, by=None, days=2, password=None):
    """Writes NAME.pem and NAME.key. Without `by` it signs itself, and can sign others."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    now = datetime.datetime.now(datetime.UTC)
    builder = x509.CertificateBuilder(
        by.subject if by else subject,
        subject,
        key.public_key(),
        x509.random_serial_number(),
        now - datetime.timedelta(days=9),
        now + datetime.timedelta(days=days),
    ).add_extension(x509.BasicConstraints(ca=by is None, path_length=None), critical=True)
    if hosts:
        names = [x509.IPAddress(ipaddress.ip_address(h)) if h[0].isdigit() else x509.DNSName(h) for h in hosts]
        builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)

    certfile, keyfile, pem = folder / f"{name}.pem", folder / f"{name}.key", serialization.Encoding.PEM
    certfile.write_bytes(builder.sign(by.key if by else key, hashes.SHA256()).public_bytes(pem))
    encryption = serialization.BestAvailableEncryption(password) if password else serialization.NoEncryption()
    keyfile.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, encryption))
    return SimpleNamespace(certfile=str(certfile), keyfile=str(keyfile), key=key, subject=subject)
