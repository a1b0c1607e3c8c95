"""A TLS proxy in front of a server that a test has started."""

from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import httpx
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from starlette.responses import Response
from starlette.routing import Route, Router

from tests.web.serving import in_thread


@contextmanager
def tls_proxy(folder, prefix, target):
    """Serve `target` over HTTPS under a prefix, as nginx would, and yield the proxy's address."""

    async def forward(request):
        path = f"{target}{request.path_params['rest']}?{request.url.query}"
        headers = {**request.headers, "x-forwarded-proto": "https"}
        async with httpx.AsyncClient(trust_env=False, verify=False, timeout=90) as client:
            body = await request.body()
            got = await client.request(request.method, path, headers=headers, content=body)
        return Response(got.content, got.status_code, got.headers)

    key = ec.generate_private_key(ec.SECP256R1())
    name, now = x509.Name.from_rfc4514_string("CN=127.0.0.1"), datetime.now(UTC)
    unsigned = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now + timedelta(1))
    pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    (file := folder / "proxy.pem").write_bytes(
        pem + unsigned.sign(key, SHA256()).public_bytes(Encoding.PEM)
    )
    proxy = Router([Route(prefix + "/{rest:path}", forward, methods=["GET", "POST"])])
    with in_thread(proxy, ssl_certfile=file) as address:
        yield address.replace("http:", "https:")
