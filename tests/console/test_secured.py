"""Three nodes with authentication, as each kind of caller sees them."""

import pytest
from browser import place
from deployments import PASSWORD, Deployment
from playwright.sync_api import expect

ORDERS = place("acme", "shop", "persistent", "orders")


@pytest.fixture(scope="module")
def cluster(deployment):
    deployment.secured_cluster()
    deployment.call("PUT", "/admin/v2/tenants/acme", {"adminRoles": ["ada", "carol"]})
    for namespace in ("acme/shop", "rival/secrets"):
        deployment.namespace(namespace)
    deployment.client().create_producer("acme/shop/orders").send(b"one order")
    for role, action in (("reader", "consume"), ("writer", "produce")):
        grant = f"/admin/v2/persistent/acme/shop/orders/permissions/{role}"
        deployment.call("POST", grant, [action])
    return deployment


def sections(tab):
    return tab.page.get_by_role("navigation", name="Main").get_by_role("link")


def test_a_token_is_asked_for_kept_in_the_tab_and_given_up(cluster, visit):
    tab = visit(cluster.http[0], f"{ORDERS}?tab=messages")
    tab.sign_in(cluster.token[:-4] + "AAAA")
    expect(tab.page.get_by_role("alert")).to_contain_text("signature")
    tab.snap("sign-in")
    tab.sign_in(f" {cluster.token} ")
    expect(tab.page.locator("summary")).to_contain_text("one order")
    tab.page.reload()
    expect(sections(tab)).to_have_text(["Overview", "Tenants", "Cores", "Bookies"])
    assert tab.context.storage_state() == {"cookies": [], "origins": []}
    assert not any(cluster.token in request.url for request in tab.requests)
    other = tab.context.new_page()
    other.goto(tab.origin)
    expect(other.get_by_label("Token")).to_be_visible()
    other.close()
    tab.press("Sign out")
    expect(tab.page.get_by_label("Token")).to_be_visible()
    assert tab.page.evaluate("() => sessionStorage.length") == 0


def test_a_tenants_admin_has_that_tenant_alone_until_the_password_goes(cluster, visit):
    tab = visit(cluster.http[1])
    tab.expected |= {401, 403}
    tab.page.get_by_label("User").fill("ada")
    tab.page.get_by_label("Password").fill(PASSWORD)
    tab.page.keyboard.press("Enter")
    expect(tab.names("Tenants")).to_have_text(["acme"])
    expect(sections(tab)).to_have_text(["Tenants"])
    for forbidden in ("overview", "bookies", place("rival", "secrets")):
        tab.go(forbidden)
        expect(tab.page.get_by_role("alert").first).to_contain_text('Not allowedRole "ada"')
    tab.snap("forbidden")
    tab.go(f"{ORDERS}?tab=ledgers")
    expect(tab.rows("Ledgers")).to_contain_text("Shown to superusers")
    expect(tab.page.get_by_role("button", name="Unload")).to_be_visible()
    (cluster.directory / "users").write_text("")
    expect(tab.page.get_by_label("Token")).to_be_visible()
    expect(tab.page.get_by_role("alert")).to_contain_text("password")


def test_a_grant_leads_to_its_topic_and_no_further(cluster, visit):
    for node, role in ((0, "reader"), (1, "reader"), (2, "writer")):
        tab = visit(cluster.http[node])
        tab.expected.add(403)
        tab.sign_in(cluster.token_of(role))
        expect(tab.names("Your grants")).to_have_text(["persistent://acme/shop/orders"])
        expect(tab.card("Tenants")).to_contain_text("Your role administers no tenant")
        tab.snap("grants")
        tab.names("Your grants").click()
        tab.follow("Messages")
        seen = "one order" if role == "reader" else "Not allowed"
        expect(tab.card("Messages")).to_contain_text(seen)
        expect(tab.page.locator("header button")).to_have_count(0)


def test_forwarding_gives_no_caller_more_than_it_has(cluster):
    for node in range(3):
        for role, status in (("reader", 403), ("carol", 204)):
            caller = {"Authorization": f"Bearer {cluster.token_of(role)}"}
            unload = "/admin/v2/persistent/acme/shop/orders/unload"
            assert cluster.request("PUT", unload, None, node, caller)[0] == status


def test_no_cursor_names_what_its_caller_may_not_see(cluster):
    for tenant, admins in (("b1", ["eve"]), ("b2", []), ("b3", ["eve"]), ("b4", [])):
        cluster.call("PUT", f"/admin/v2/tenants/{tenant}", {"adminRoles": admins})
    eve = {"Authorization": f"Bearer {cluster.token_of('eve')}"}
    for query, name, following in (("", "b1", "b1"), ("&after=b1", "b3", None)):
        _, page = cluster.request("GET", f"/geminga/v1/tenants?limit=1{query}", headers=eve)
        assert ([it["name"] for it in page["items"]], page["next"]) == ([name], following)


def test_a_certificate_signs_in_by_itself_also_at_the_proxy(cluster, visit):
    cluster.proxy(*cluster.tls_ports())
    for address in (cluster.https[0], cluster.https[-1]):
        origin, files = f"https://{address}", cluster.directory
        shown = {"origin": origin, "certPath": files / "carol.pem", "keyPath": files / "carol.key"}
        options = {"client_certificates": [shown], "ignore_https_errors": True}
        tab = visit(origin, f"{ORDERS}?tab=messages", **options)
        expect(tab.page.locator("summary")).to_contain_text("one order")
        expect(tab.page.locator(".who")).to_have_text("carol")
        tab.press("Unload")
        tab.agree("Unload topic")


def test_an_anonymous_role_looks_round_and_is_told_where_to_sign_in(cluster, tmp_path, visit):
    with Deployment(cluster.binary, tmp_path) as server:
        keys = [f"token_secret_file={cluster.directory}/secret", "superuser_roles=root"]
        server.standalone(*(f"--set=auth.{key}" for key in [*keys, "anonymous_role=guest"]))
        server.token = cluster.token
        server.call("POST", "/admin/v2/namespaces/public/default/permissions/guest", ["consume"])
        server.call("PUT", "/admin/v2/persistent/public/default/news")
        for name, status in (("other.test", 403), ("localhost", 204)):
            guest = {"Authorization": "", "Host": name, "Origin": f"http://{name}"}
            subscription = "/admin/v2/persistent/public/default/news/subscription/s"
            assert server.request("PUT", subscription, headers=guest)[0] == status
        tab = visit(server.http[0], place("public"))
        tab.expected.add(401)
        tab.follow("public/default")
        expect(tab.names("Topics")).to_have_text(["news"])
        expect(tab.go("cores").page.get_by_role("alert")).to_contain_text("Sign in to see this")
        tab.press("Sign in")
        tab.sign_in(cluster.token)
        expect(tab.rows("Shards of This node")).to_have_count(2)
        tab.page.close()
