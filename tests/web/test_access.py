"""Who can use the dashboard, on a machine where everyone shares loopback."""

import socket

import aiohttp
import pytest

from runnerd.web import address
from runnerd.web.server import Dashboard
from tests.web.helpers import in_process

PAUSE = {"kind": "pool", "name": "box"}


@pytest.fixture
async def client(tmp_path):
    async with in_process(tmp_path) as client:
        yield client


async def status_of(session, method, url, **options):
    async with session.request(method, url, **options) as reply:
        return reply.status


async def test_every_route_needs_the_token(client, tmp_path):
    dashboard = Dashboard(tmp_path)
    routes = [
        (route.method, route.resource.canonical.replace(dashboard._access.root, client.root))
        for route in dashboard._application().router.routes()
    ]
    assert len(routes) > 20
    wrong = "0" * len(client.token)
    attempts = [
        {},
        {"params": {"token": ""}},
        {"params": {"token": client.token[:-1]}},
        {"params": {"token": "é"}},
        {"headers": {"Authorization": f"Bearer {wrong}"}},
        {"headers": {"Cookie": f"runnerd-token={wrong}"}},
    ]
    async with aiohttp.ClientSession() as stranger:
        for method, path in [*routes, ("DELETE", "/")]:
            url = f"{client.url.origin()}{path}"
            for attempt in attempts:
                assert await status_of(stranger, method, url, **attempt) == 403, (path, attempt)
        header = {"Authorization": f"Bearer {client.token}"}
        assert await status_of(stranger, "GET", client.url_of("/jobs"), headers=header) == 200


async def test_cookie_goes_only_to_a_path_that_other_users_do_not_know(client):
    (cookie,) = client.session.cookie_jar
    assert (cookie["path"], bool(cookie["httponly"])) == (client.root, True)
    assert not client.session.cookie_jar.filter_cookies(client.url.with_port(9).with_query(None))
    assert client.token not in (await client.get("/"))[1]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9999"}, 200),  # ssh -L with another port
        ({"Host": "[::1]:9999"}, 200),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "localhost.example:8377"}, 403),
        ({"Origin": "http://127.0.0.1:9"}, 403),  # another user's server
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 403),
    ],
)
async def test_other_hosts_and_origins_are_refused_even_with_the_cookie(client, headers, status):
    assert (await client.get("/", **headers))[0] == status


async def test_printed_url_opens_from_a_terminal_on_another_site_but_not_in_a_frame(client):
    for destination, status in (("document", 200), ("iframe", 403)):
        headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": destination}
        assert await status_of(client.session, "GET", client.url, headers=headers) == status


async def test_order_with_only_the_cookie_must_come_from_our_own_page(client):
    url = client.url_of("/orders/pause")
    assert await status_of(client.session, "POST", url, data=PAUSE) == 403
    own = {"Origin": str(client.url.origin())}
    assert await status_of(client.session, "POST", url, data=PAUSE, headers=own) != 403


@pytest.mark.parametrize(
    ("listen", "advice"),
    [
        ("0.0.0.0:8377", "not loopback"),
        ("login1:8377", "ssh -L"),
        ("localhost", "such as 8377 or 127.0.0.1:8377"),
        ("70000", "such as 8377"),
        ("", "such as 8377"),
    ],
)
def test_bad_address_gets_the_accepted_forms(listen, advice):
    with pytest.raises(address.BadAddress, match=advice):
        address.bind(listen)


def test_taken_port_is_an_error_only_if_it_was_asked_for(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        monkeypatch.setattr(address, "DEFAULT_PORT", port)
        with address.bind(None) as other:
            assert other.getsockname()[1] != port
        with pytest.raises(address.BadAddress, match="already in use"):
            address.bind(f"localhost:{port}")
