"""Three nodes without authentication. The browser reaches only one of them, or the proxy."""

import re
from urllib.parse import quote

import pulsar
import pytest
from browser import place
from playwright.sync_api import expect
from pulsar.schema import AvroSchema, Long, Record, String
from servers import eventually

NO_CREATION = {"allowAutoTopicCreation": False}
MARKUP = "<img src=x onerror=alert(1)><b>\"'&amp;"
ODD_TOPICS = [MARKUP, "a b+c%2F?d#e=", "...", "partitioned", "Ünï  \u202eçode\\", "__proto__"]
ODD_SUBSCRIPTIONS = [f"{MARKUP}</b>", "..", "a/b c+%41", "__proto__"]


class Order(Record):
    id = Long()
    note = String()


@pytest.fixture(scope="module")
def cluster(deployment):
    deployment.cluster("--set=log.rollover_entries=20")
    deployment.namespace("shop/live")
    return deployment


@pytest.fixture(scope="module")
def client(cluster):
    return cluster.client()


def route(topic):
    return f"/admin/v2/persistent/shop/live/{quote(topic, safe='')}"


def page_of(topic, tab):
    return f"{place('shop', 'live', 'persistent', topic)}?tab={tab}"


def fill(client, topic, count, subscription="audit"):
    client.subscribe(f"shop/live/{topic}", subscription).close()
    producer = client.create_producer(f"shop/live/{topic}", producer_name="till")
    for number in range(count):
        producer.send(f"message {number}".encode())
    return producer


def stranger_to(cluster, topic):
    """A node that would redirect a request about the topic."""
    plain = {"X-Geminga-Forward": "false"}
    asked = (cluster.request("GET", f"{route(topic)}/stats", None, n, plain) for n in range(3))
    return cluster.http[[status for status, _ in asked].index(307)]


def test_a_forwarded_request_is_refused_what_the_owner_would_refuse(cluster):
    topic = route("forwarded")
    cluster.call("PUT", topic)
    node = cluster.http.index(stranger_to(cluster, "forwarded"))
    browser = {"User-Agent": "Mozilla/5.0", "Accept-Language": "en"}
    peek = f"{topic}/subscription/made/position/1"
    assert cluster.request("GET", peek, None, node, browser)[0] == 403
    assert cluster.call("GET", f"{topic}/subscriptions") == []
    lookup = "/lookup/v2/topic/persistent/shop/live/forwarded"
    assert cluster.request("GET", lookup, None, node)[0] == 200
    assert cluster.request("GET", lookup, None, node, {"X-Pulsar-ListenerName": "x"})[0] == 405


def test_the_overview_sums_all_brokers_and_its_charts_follow(cluster, client, visit):
    cluster.namespace("charts/all")
    cluster.call("PUT", "/admin/v2/persistent/charts/all/clicks/partitions", 12)
    client.subscribe("charts/all/clicks", "slow").close()
    producer = client.create_producer("charts/all/clicks")
    for _ in range(36):
        producer.send(b"click")
    tab = visit(cluster.http[0], f"{place('charts')}?tab=activity")
    expect(tab.page.get_by_role("group", name="Backlog").locator("strong")).to_have_text("36")
    expect(tab.page.get_by_role("group", name="Loaded")).to_contain_text("12on 3 brokers")
    expect(tab.card("Write latency")).to_contain_text("No writes seen yet")
    sent = 36

    def publish_until_charted():
        nonlocal sent
        producer.send(b"click")
        sent += 1
        rate, latency = (
            tab.card(title).locator(".key strong").first.inner_text()
            for title in ("Rate", "Write latency")
        )
        return [] if float(rate) > 0 and latency.endswith("s") else [rate, latency]

    eventually(publish_until_charted)
    expect(tab.card("Backlog").locator(".key")).to_have_text(f"Unacknowledged{sent}")
    expect(tab.card("Backlog").locator("path.line")).to_have_attribute("d", re.compile("L"))
    expect(tab.rows("Largest backlogs")).to_have_count(5)

    tab.go(place("charts", "all"))
    expect(tab.rows("Topics").locator("td").nth(4)).to_have_text(str(sent))
    tab.follow("clicks")
    expect(tab.rows("Producers")).to_have_count(12)
    tab.snap("topic")
    tab.follow("Partitions")
    expect(tab.rows("Partitions")).to_have_count(12)
    assert set(tab.rows("Partitions").locator("td:nth-child(2)").all_inner_texts()) == {
        *cluster.http
    }
    tab.snap("partitions")
    for _ in range(12):
        producer.send(b"click")
    tab.go("overview")
    expect(tab.rows("Busiest topics")).to_have_count(5)
    tab.snap("overview")
    tab.go("cores")
    for address in cluster.http:
        expect(tab.rows(f"Shards of {address}")).to_contain_text(re.compile(r"\d%"))
    tab.snap("cores")


def test_odd_names_stay_text_and_survive_links_and_requests(cluster, client, visit):
    for topic in ODD_TOPICS:
        cluster.call("PUT", route(topic))
    tab = visit(cluster.http[1], place("shop", "live"))
    for topic in ODD_TOPICS:
        tab.page.get_by_label("Search topics").fill(topic.upper())
        expect(tab.names("Topics")).to_have_text([topic])
        tab.names("Topics").click()
        expect(tab.card("Producers")).to_contain_text("No producer is attached")
        assert tab.page.locator("h1").text_content() == topic
        tab.page.go_back()
        expect(tab.page.get_by_label("Search topics")).to_have_value(topic.upper())

    topic = f"shop/live/{MARKUP}"
    for name in ODD_SUBSCRIPTIONS:
        client.subscribe(topic, name, consumer_name=MARKUP)
    producer = client.create_producer(topic, producer_name=MARKUP)
    producer.send(MARKUP.encode(), {MARKUP: MARKUP}, partition_key=MARKUP)
    tab = visit(stranger_to(cluster, MARKUP), page_of(MARKUP, "messages"))
    tab.page.locator("summary").click()
    expect(tab.page.locator("pre")).to_have_text(MARKUP)
    expect(tab.page.locator("details .facts .name")).to_have_text([MARKUP] * 4)
    expect(tab.page.locator("main :is(img, b)")).to_have_count(0)
    tab.snap("markup")
    tab.follow("Subscriptions")
    expect(tab.names("Subscriptions")).to_have_text(sorted(ODD_SUBSCRIPTIONS))
    expect(tab.names("Consumers")).to_have_text([MARKUP] * 4)
    expect(tab.page.locator("main :is(img, b)")).to_have_count(0)
    for index, name in enumerate(sorted(ODD_SUBSCRIPTIONS)):
        tab.press("Clear", tab.rows("Subscriptions").nth(index))
        tab.agree("Clear backlog")
        subscriptions = cluster.call("GET", f"{route(MARKUP)}/stats")["subscriptions"]
        assert subscriptions[name]["msgBacklog"] == 0
        assert sum(it["msgBacklog"] for it in subscriptions.values()) == 3 - index


def test_messages_are_decoded_and_paged_and_looking_subscribes_to_nothing(cluster, client, visit):
    producer = client.create_producer(
        "shop/live/orders",
        schema=AvroSchema(Order),
        batching_enabled=True,
        batching_max_publish_delay_ms=60_000,
        compression_type=pulsar.CompressionType.ZSTD,
    )
    for number in range(40):
        order = Order(id=2**60 + number, note=f"order {number}")
        producer.send_async(order, None, {"shop": "Oslo"}, partition_key=f"customer-{number % 7}")
    producer.flush()
    tab = visit(stranger_to(cluster, "orders"), page_of("orders", "messages"))
    messages = tab.page.locator("summary")
    expect(messages).to_contain_text([f'"order {number}"' for number in range(39, 14, -1)])
    messages.first.click()
    expect(tab.page.locator("pre")).to_have_text(f'{{ "id": {2**60 + 39}, "note": "order 39" }}')
    tab.snap("messages")
    tab.press("Next")
    tab.page.reload()
    expect(messages).to_contain_text([f'"order {number}"' for number in range(14, -1, -1)])
    expect(messages).to_have_count(15)
    tab.press("First")
    tab.page.get_by_label("Follow").check()
    producer.send_async(Order(id=1, note="the latest"), None)
    producer.flush()
    expect(messages.first).to_contain_text("the latest")
    tab.page.get_by_label("Show").select_option("As bytes")
    expect(messages.first).to_contain_text(b"the latest".hex(" "))
    tab.follow("Schema")
    expect(tab.card("Schema")).to_contain_text(re.compile('AVRO.*"name": "Order"', re.DOTALL))
    tab.snap("schema")
    assert cluster.call("GET", f"{route('orders')}/subscriptions") == []
    assert tab.changes() == []


def test_nothing_is_changed_until_it_is_confirmed(cluster, client, visit):
    producer = fill(client, "invoices", 5)
    tab = visit(stranger_to(cluster, "invoices"), page_of("invoices", "subscriptions"))
    backlog = tab.rows("Subscriptions").locator("td").nth(4)
    expect(backlog).to_have_text(re.compile("^5 "))
    for label in ("Skip", "Reset", "Clear", "Delete"):
        tab.press(label, tab.card("Subscriptions"))
        expect(tab.dialog).to_contain_text("audit on persistent://shop/live/invoices")
        tab.page.keyboard.press("Enter")
        expect(tab.dialog).to_have_count(0)
    assert tab.changes() == []

    tab.press("Skip")
    tab.dialog.get_by_label("Entries").fill("2")
    tab.agree("Skip entries")
    expect(backlog).to_have_text(re.compile("^3 "))
    tab.press("Peek")
    expect(tab.page.locator("summary")).to_contain_text(["message 2", "message 3", "message 4"])
    expect(tab.page.locator("summary")).to_have_count(3)
    tab.page.go_back()
    tab.press("Reset")
    tab.snap("reset")
    tab.agree("Reset position")
    expect(backlog).to_have_text(re.compile("^5 "))
    tab.press("New subscription")
    tab.dialog.get_by_label("Name").fill("billing")
    tab.dialog.get_by_label("Starts at").select_option("earliest")
    tab.agree("Create subscription")
    client.subscribe("shop/live/invoices", "billing", consumer_name="biller")
    expect(tab.rows("Consumers")).to_contain_text("biller")
    expect(tab.rows("Subscriptions").nth(1).locator("td").nth(4)).to_have_text(re.compile("^5 "))
    tab.snap("subscriptions")
    tab.press("Delete", tab.rows("Subscriptions").first)
    tab.agree("Delete subscription")
    expect(tab.names("Subscriptions")).to_have_text(["billing"])

    tab.expected.add(412)
    tab.press("Delete", tab.page.locator("header"))
    expect(tab.dialog.get_by_role("button", name="Delete topic")).to_be_disabled()
    tab.dialog.get_by_label("to confirm").fill("invoices")
    tab.press("Delete topic")
    expect(tab.dialog.get_by_role("alert")).to_contain_text("has producers or consumers")
    tab.snap("delete")
    producer.close()
    cluster.call("POST", "/admin/v2/namespaces/shop/live/autoTopicCreation", NO_CREATION)
    tab.dialog.get_by_label("Disconnect").check()
    tab.agree("Delete topic")
    expect(tab.page.locator("h1")).to_have_text("live")
    assert cluster.request("GET", f"{route('invoices')}/partitions")[0] == 404


def test_the_proxy_serves_it_all(cluster, client, visit):
    tab = visit(cluster.proxy(), place())
    tab.press("New tenant")
    tab.dialog.get_by_label("Name").fill("acme")
    tab.agree("Create tenant")
    tab.press("New namespace")
    tab.dialog.get_by_label("Name").fill("eu")
    tab.agree("Create namespace")
    expect(tab.card("Topics")).to_contain_text("The namespace has no topics")
    tab.press("New topic")
    tab.dialog.get_by_label("Name").fill("events")
    tab.dialog.get_by_label("Partitions").fill("2")
    tab.agree("Create topic")
    tab.press("Add partitions")
    tab.agree("Add partitions")
    expect(tab.page.locator("header")).to_contain_text("3 partitions")
    client.subscribe("acme/eu/events", "all").close()
    client.create_producer("acme/eu/events-partition-2").send(b"in the last one")
    tab.press("Unload")
    tab.agree("Unload topic")
    tab.follow("Messages")
    tab.page.get_by_label("Partition, 0 to 2").fill("2")
    tab.page.keyboard.press("Enter")
    expect(tab.page.locator("summary")).to_contain_text("in the last one")
    tab.follow("Policies")
    expect(tab.card("Policies")).to_contain_text("inherited")
    tab.snap("policies")
    tab.follow("acme")
    tab.press("Delete")
    tab.dialog.get_by_label("to confirm").fill("acme")
    tab.dialog.get_by_label("Also delete").check()
    tab.agree("Delete tenant")
    expect(tab.names("Tenants").first).to_be_visible()
    expect(tab.names("Tenants").filter(has_text="acme")).to_have_count(0)
    tab.snap("tenants")


def test_ledgers_name_their_bookies_and_repair_is_followed(cluster, client, visit):
    cluster.call("PUT", route("journal"))
    fill(client, "journal", 30).close()
    tab = visit(cluster.http[0], page_of("journal", "ledgers"))
    expect(tab.rows("Ledgers")).to_have_count(2)
    expect(tab.rows("Ledgers").last).to_contain_text(re.compile("closed20.*3/3/2"))
    holders = tab.rows("Ledgers").last.locator("td").last.locator(".badge")
    # A ledger closes on two confirmations, so the third bookie may first have to clear a doubt.
    expect(holders).to_have_text([re.compile(r"^[\d.:]+$")] * 3)
    assert sorted(holders.all_inner_texts()) == sorted(cluster.peers)
    tab.snap("ledgers")

    tab.go("bookies")
    tab.expected.add(503)
    third = tab.rows("Bookies").filter(has_text=cluster.peers[2])
    expect(tab.card("Repair")).to_contain_text("Every ledger has all its copies")
    expect(tab.card("Metadata")).to_contain_text("Can lose 1 member")
    for order, state in (("Make read-only", "read-only"), ("Make writable", "writable")):
        tab.press(order, third)
        tab.agree(order)
        expect(third.locator(".badge")).to_have_text(state)
    cluster.kill("node2")
    answer = cluster.call("GET", "/geminga/v1/activity")
    assert answer["silentBrokers"] == [cluster.http[2]]
    expect(third.locator(".badge")).to_have_text("down")
    expect(tab.card("Repair")).to_contain_text(re.compile(r"Repair([1-9]\d*) of \1 ledgers under-"))
    tab.snap("bookies")

    spare = visit(cluster.spare_bookie(), "cores")
    expect(spare.rows("Shards of This node")).to_have_count(1)
    expect(spare.page.locator("aside nav a")).to_have_text(["Cores", "Bookies"])
    expect(tab.card("Repair")).to_contain_text("3 of 4")
    tab.press("Decommission", third)
    tab.dialog.get_by_label("to confirm").fill(cluster.peers[2])
    tab.agree("Decommission")
    # Not all of them: open ledgers are left to their writers for half a minute.
    mended = tab.card("Repair").get_by_role("meter")
    expect(mended).to_have_attribute("aria-valuenow", re.compile("^[1-9]"))
