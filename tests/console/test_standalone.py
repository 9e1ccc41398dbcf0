"""One server: large namespaces, hard messages, other sites' pages, and the page's own manners."""

import base64
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pulsar
import pytest
from browser import place
from playwright.sync_api import expect
from pulsar.schema import AvroSchema, JsonSchema, Record, String
from servers import HOST

TOPICS = max(2000, int(os.environ.get("GEMINGA_TEST_TOPICS", "0")))


@pytest.fixture(scope="module")
def server(deployment):
    deployment.standalone()
    deployment.namespace("t/n")
    return deployment


@pytest.fixture(scope="module")
def client(server):
    return server.client()


def messages(server, topic, query=""):
    return server.call("GET", f"/geminga/v1/messages/t/n/persistent/{topic}?{query}")


def test_a_large_namespace_is_fetched_and_drawn_a_page_at_a_time(server, visit):
    server.namespace("t/big")
    names = [f"device-{number:04}" for number in range(2000)]
    names += [f"sensor-{number}" for number in range(2000, TOPICS)]
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda it: server.call("PUT", f"/admin/v2/persistent/t/big/{it}"), names))
    server.call("PUT", "/admin/v2/persistent/t/big/wide/partitions", 100_000)
    server.call("PUT", "/admin/v2/non-persistent/t/big/device-1999")
    tab = visit(server.http[0], place("t", "big"))
    expect(tab.names("Topics")).to_have_text(names[:25])
    tab.snap("namespace")
    tab.press("Next")
    expect(tab.names("Topics")).to_have_text(names[25:50])
    tab.press("Previous")
    expect(tab.names("Topics")).to_have_text(names[:25])
    search = tab.page.get_by_label("Search topics")
    search.fill("E-1999")
    expect(tab.rows("Topics")).to_contain_text(["device-1999idle", "device-1999non-persistent"])
    search.fill("no such")
    expect(tab.card("Topics")).to_contain_text("Nothing matches “no such”")
    search.fill("wide")
    tab.follow("wide")
    expect(tab.card("Producers")).to_contain_text("This would load all 100,000 partitions")
    tab.follow("Partitions")
    tab.page.get_by_label("Search partitions").fill("99999")
    expect(tab.names("Partitions")).to_have_text(["wide-partition-99999"])
    assert tab.page.locator("*").count() < 200
    answers = [it.response() for it in tab.requests if "/v1/" in it.url or "/v2/" in it.url]
    assert max(int(it.headers["content-length"]) for it in answers if it) < 12_000
    assert server.call("GET", "/geminga/v1/activity/t/big")["total"]["loadedTopics"] == 0


def test_pages_of_any_size_have_each_topic_once(server):
    server.namespace("t/few")
    names = [f"{domain}://t/few/{it}" for domain in ("persistent", "non-persistent") for it in "ab"]
    for name in names:
        server.call("PUT", f"/admin/v2/{name.replace('://', '/')}")
    for limit in range(1, 6):
        seen, after = [], ""
        while after is not None:
            page = server.call("GET", f"/geminga/v1/topics/t/few?limit={limit}&after={after}")
            assert 0 < len(page["items"]) <= limit
            seen, after = seen + [it["name"] for it in page["items"]], page["next"]
        assert seen == names
    for query in ("limit=0", "limit=101", "limit=x"):
        assert server.request("GET", f"/geminga/v1/topics/t/few?{query}")[0] == 400
    assert server.request("GET", "/geminga/v1/topics/t/none")[0] == 404


def test_pages_of_any_size_have_each_message_once_in_either_order(server, client):
    options = {"batching_enabled": True, "batching_max_publish_delay_ms": 60_000}
    producer, values = client.create_producer("t/n/batches", **options), []
    for size in (3, 1, 5, 1, 2):
        for _ in range(size):
            values.append(str(len(values)))
            producer.send_async(values[-1].encode(), None)
        producer.flush()
    for order, wanted in (("oldest", values), ("newest", values[::-1])):
        for limit in (1, 2, 3, 4, 12, 13):
            pages = [messages(server, "batches", f"order={order}&limit={limit}")]
            while start := pages[-1]["next"]:
                pages.append(
                    messages(server, "batches", f"order={order}&limit={limit}&from={start}")
                )
            assert [it["value"] for page in pages for it in page["messages"]] == wanted
            assert all(len(page["messages"]) == limit for page in pages[:-1])
    times = [it["publishTime"] for it in messages(server, "batches", "order=oldest")["messages"]]
    for order, time, count in (
        ("oldest", times[0], 12),
        ("oldest", times[-1] + 1, 0),
        ("newest", times[-1], 12),
        ("newest", times[0] - 1, 0),
    ):
        assert len(messages(server, "batches", f"order={order}&time={time}")["messages"]) == count
    for query in ("from=1", "from=1:2:3:4", "from=1:2&time=3", "order=best"):
        assert (
            server.request("GET", f"/geminga/v1/messages/t/n/persistent/batches?{query}")[0] == 400
        )


def test_chunked_huge_binary_and_encrypted_messages_are_shown_in_bounds(server, client, visit):
    server.run("openssl", "genrsa", "-traditional", "-out", "private.pem", "2048")
    server.run("openssl", "rsa", "-in", "private.pem", "-pubout", "-out", "public.pem")
    keys = pulsar.CryptoKeyReader(*(f"{server.directory}/{it}.pem" for it in ("public", "private")))
    long = base64.b64encode(os.urandom(4 << 20))
    plain = client.create_producer("t/n/hard", chunking_enabled=True)
    plain.send(long)
    plain.send(b"\x00\xff\xfeabc")
    client.create_producer("t/n/hard", encryption_key="k", crypto_key_reader=keys).send(b"secret")
    lz4 = pulsar.CompressionType.LZ4
    client.create_producer("t/n/hard", compression_type=lz4).send(bytes(17 << 20))
    bomb, sealed, binary, whole, part = messages(server, "hard")["messages"]
    assert "decompress" in bomb["problem"] and bomb["size"] < 1 << 20
    assert sealed["encrypted"] and b"secret" not in base64.b64decode(sealed["value"])
    assert (binary["format"], binary["value"]) == ("base64", "AP/+YWJj")
    assert (whole["size"], whole["chunks"], whole["truncated"]) == (len(long), 2, True)
    assert whole["value"] == long[: (1 << 20) // 25].decode()
    assert part["problem"].startswith("chunk 1 of 2")

    tab = visit(server.http[0], f"{place('t', 'n', 'persistent', 'hard')}?tab=messages")
    tab.page.locator("summary").nth(2).click()
    expect(tab.page.locator("pre")).to_have_text("000000 00 ff fe 61 62 63 ...abc")
    tab.page.locator("summary").nth(3).click()
    tab.snap("hard-messages")
    tab.press("Show more")
    expect(tab.page.get_by_role("button", name="Show more")).to_have_count(0)
    assert tab.page.locator("pre").last.text_content() == long[: 1 << 20].decode()


def test_a_page_ends_once_much_has_been_unpacked_and_huge_records_wait_to_be_asked(server, client):
    class Blob(Record):
        text = String()

    options = {"schema": AvroSchema(Blob), "compression_type": pulsar.CompressionType.LZ4}
    producer = client.create_producer("t/n/bombs", **options)
    for size in (1, 1, 9, 9):
        producer.send(Blob(text="x" * (size << 20)))
    first = messages(server, "bombs")
    rest = messages(server, "bombs", f"from={first['next']}")
    assert [[it["size"] >> 20 for it in page["messages"]] for page in (first, rest)] == [
        [9, 9],
        [1, 1],
    ]
    assert all("too large" in it["problem"] for it in rest["messages"])
    (alone,) = messages(server, "bombs", f"from={first['next']}&limit=1")["messages"]
    assert alone["value"].startswith('{"text":"xxx') and "problem" not in alone


def test_a_message_that_breaks_its_schema_is_shown_with_the_reason(server, client):
    class Note(Record):
        text = String()

    schema = JsonSchema(Note)
    producer = client.create_producer("t/n/notes", schema=schema)
    producer.send(Note(text="fine"))
    schema.encode = lambda _: b"not JSON"
    producer.send(Note(text=""))
    broken, fine = messages(server, "notes")["messages"]
    assert (fine["format"], fine["schemaVersion"]) == ("json", 0) and "problem" not in fine
    assert broken["value"] == "not JSON" and "it is not JSON" in broken["problem"]


class Blank(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()

    def log_message(self, *_):
        pass


def test_another_sites_page_changes_nothing_and_cannot_frame_the_console(server, client, chromium):
    client.subscribe("t/n/guarded", "keep").close()
    client.create_producer("t/n/guarded").send(b"still here")
    creation = {"allowAutoTopicCreation": True, "topicType": "partitioned"}
    server.namespace("t/auto", autoTopicCreationOverride=creation | {"defaultNumPartitions": 2})
    topic, port = "/admin/v2/persistent/t/n/guarded", server.http[0].split(":")[1]
    requests = [
        ("POST", f"{topic}/subscription/keep/skip_all"),
        ("GET", f"{topic}/subscription/planted/position/1"),
        ("GET", "/admin/v2/persistent/t/auto/planted/partitions?checkAllowAutoCreation=true"),
    ]
    send = "([method, url]) => fetch(url, {method, mode: 'no-cors'}).then((it) => it.status)"
    with ThreadingHTTPServer((HOST, 0), Blank) as site, chromium.new_context() as context:
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        page = context.new_page()
        # A browser sends Sec-Fetch-Site to the first, and not to the second.
        for host in (HOST, "geminga.test"):
            page.goto(f"http://{host}:{site.server_port}/")
            for method, path in requests:
                page.evaluate(send, [method, f"http://{host}:{port}{path}"])
        with page.expect_console_message(lambda it: "frame-ancestors" in it.text):
            page.set_content(f'<iframe src="http://{server.http[0]}/"></iframe>')
        # As if that site had pointed its own name at the server.
        page.goto(f"http://other.test:{port}/status.html")
        assert [page.evaluate(send, list(it)) for it in requests] == [403] * 3
        site.shutdown()
    subscriptions = server.call("GET", f"{topic}/stats")["subscriptions"]
    assert {name: it["msgBacklog"] for name, it in subscriptions.items()} == {"keep": 1}
    assert server.call("GET", "/geminga/v1/topics/t/auto")["items"] == []
    assert [server.request(*it)[0] for it in requests[::-1]] == [200, 200, 204]


def test_it_fits_a_phone_has_a_dark_side_and_works_by_keyboard(server, client, visit):
    client.subscribe("t/n/pocket", "reader", consumer_name="phone")
    client.create_producer("t/n/pocket").send(b"hello")
    pocket = place("t", "n", "persistent", "pocket")
    tab = visit(server.http[0], viewport={"width": 375, "height": 700}, color_scheme="dark")
    for name, address, sign in (
        ("overview", "overview", "pocket"),
        ("subscriptions", f"{pocket}?tab=subscriptions", "phone"),
        ("messages", f"{pocket}?tab=messages", "hello"),
        ("missing", "nowhere", "The console has no such page"),
    ):
        expect(tab.go(address).page.get_by_role("main")).to_contain_text(sign)
        tab.snap(f"narrow-{name}")
    body = tab.page.locator("body")
    expect(body).to_have_css("background-color", "rgb(14, 16, 25)")
    tab.press("Theme")
    tab.go(place("t")).page.reload()
    expect(body).to_have_css("background-color", "rgb(245, 246, 250)")
    tab.page.get_by_label("Search namespaces").fill("n")
    expect(tab.names("Namespaces")).to_have_text(["n"])
    for key in ("Tab", "Tab"):
        tab.page.keyboard.press(key)
    tab.page.wait_for_event("requestfinished")
    tab.page.keyboard.press("Enter")
    expect(tab.page.locator("h1")).to_have_text("n")


def test_a_hidden_tab_asks_nothing_and_old_figures_say_so(server, visit):
    tab = visit(server.http[0], "nowhere")
    tab.expected |= {0, 503}
    tab.page.clock.install()
    tab.go("overview")
    expect(tab.card("Backlog").locator(".key strong")).to_have_text(re.compile(r"\d"))
    hide = """(value) => {
        Object.defineProperty(document, "hidden", {value, configurable: true});
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    tab.page.evaluate(hide, True)
    tab.page.clock.run_for(1)
    asked = len(tab.requests)
    tab.page.clock.run_for(120_000)
    server.kill("standalone")
    assert tab.page.evaluate("() => document.hidden") and len(tab.requests) == asked
    tab.page.evaluate(hide, False)
    expect(tab.page.get_by_role("alert")).to_have_text("UnavailableThe server did not answer")
    expect(tab.card("Backlog")).to_contain_text("Stale since")
    tab.snap("stale")
    server.launch("standalone")
    expect(tab.page.get_by_role("alert")).to_have_count(0)
    expect(tab.card("Backlog")).not_to_contain_text("Stale since")
