//! A server with authentication, over HTTP.

mod cluster;
mod offload;
mod walk;
mod websocket;

use geminga_auth::sign_hs256;
use serde_json::{Value, json};
use tempfile::TempDir;
use ureq::http::Request;

use crate::support::{PATIENCE, Server, scratch, standalone};

const SECRET: &[u8] = b"a secret that only these tests know of";
const NAMESPACE: &str = "/admin/v2/namespaces/acme/shop";
const TOPIC: &str = "/admin/v2/persistent/acme/shop/orders";

/// `owner` administers `acme` and `stranger` another tenant. `reader` and `writer` have grants.
struct Guarded {
    server: Server,
    agent: ureq::Agent,
    _directory: TempDir,
}

impl Guarded {
    fn start(flags: &[&str]) -> Self {
        let directory = scratch();
        let secret = directory.path().join("secret");
        std::fs::write(&secret, SECRET).unwrap();
        let mut command = standalone(directory.path().join("data"));
        command.arg(format!("--set=auth.token_secret_file={}", secret.display()));
        command.args([
            "--set=auth.superuser_roles=root",
            "--set=auth.metrics_roles=scraper",
        ]);
        let config = ureq::Agent::config_builder().http_status_as_error(false);
        let config = config.proxy(None).timeout_global(Some(PATIENCE));
        let guarded = Self {
            server: Server::start(command.args(flags)),
            agent: config.build().new_agent(),
            _directory: directory,
        };
        guarded.furnish();
        guarded
    }

    /// Puts back whatever is missing.
    fn furnish(&self) {
        let tenant = |admin| json!({ "adminRoles": [admin], "allowedClusters": ["standalone"] });
        for (method, path, body) in [
            ("PUT", "/admin/v2/tenants/other".into(), tenant("stranger")),
            ("PUT", "/admin/v2/tenants/acme".into(), tenant("owner")),
            ("POST", "/admin/v2/tenants/acme".into(), tenant("owner")),
            ("PUT", NAMESPACE.into(), Value::Null),
            (
                "POST",
                format!("{NAMESPACE}/permissions/reader"),
                json!(["consume"]),
            ),
            (
                "POST",
                format!("{NAMESPACE}/permissions/writer"),
                json!(["produce"]),
            ),
        ] {
            let status = self.status("root", method, &path, body);
            assert!(matches!(status, 204 | 409), "{path}: {status}");
        }
    }

    fn send(
        &self,
        header: Option<(&str, &str)>,
        method: &str,
        path: &str,
        body: Value,
    ) -> (u16, String) {
        let url = format!("http://{}{path}", self.server.http_address);
        let mut request = Request::builder().method(method).uri(url);
        if let Some((name, value)) = header {
            request = request.header(name, value);
        }
        let response = match body {
            Value::Null if matches!(method, "GET" | "DELETE") => {
                self.agent.run(request.body(()).unwrap())
            }
            body => self.agent.run(request.body(body.to_string()).unwrap()),
        };
        let (head, mut body) = response.unwrap().into_parts();
        let body = String::from_utf8_lossy(&body.read_to_vec().unwrap()).into();
        (head.status.as_u16(), body)
    }

    /// The role `anonymous` shows nothing.
    fn call(&self, role: &str, method: &str, path: &str, body: Value) -> (u16, String) {
        let token = format!("Bearer {}", sign_hs256(SECRET, role, None));
        let header = (role != "anonymous").then_some(("Authorization", &*token));
        self.send(header, method, path, body)
    }

    fn status(&self, role: &str, method: &str, path: &str, body: Value) -> u16 {
        self.call(role, method, path, body).0
    }

    fn read(&self, role: &str, path: &str) -> Value {
        let (status, body) = self.call(role, "GET", path, Value::Null);
        assert_eq!(status, 200, "{path}: {body}");
        serde_json::from_str(&body).unwrap()
    }
}

#[test]
fn bad_credentials_get_nowhere_and_stay_out_of_answers_and_the_log() {
    let guarded = Guarded::start(&["--set=log_level=debug"]);
    let good = sign_hs256(SECRET, "root", None);
    let claims = good.split('.').nth(1).unwrap();
    let expired = sign_hs256(SECRET, "root", Some(1_000_000));
    let forged = sign_hs256(b"another secret, of the very same length", "root", None);
    for (name, value) in [
        ("Authorization", format!("Bearer {expired}")),
        ("Authorization", format!("Bearer {forged}")),
        // The header is {"alg":"none"}.
        (
            "Authorization",
            format!("Bearer eyJhbGciOiJub25lIn0.{claims}."),
        ),
        ("Authorization", format!("Basic {good}")),
    ] {
        let ask = |path| guarded.send(Some((name, &value)), "GET", path, Value::Null);
        let (status, body) = ask("/admin/v2/tenants");
        assert_eq!(status, 401, "{name}: {value}");
        assert!(!body.contains(claims), "{body}");
        assert_eq!(ask("/status.html").0, 200);
    }
    let log = guarded.server.process.log().join("\n");
    assert!(!log.contains(claims) && !log.contains(str::from_utf8(SECRET).unwrap()));
}

#[test]
fn a_connection_outlasts_a_refusal_that_came_before_the_body() {
    use std::io::{BufRead, BufReader, Write};
    let guarded = Guarded::start(&[]);
    let mut stream = crate::support::Socket::dial(guarded.server.http_address).0;
    let mut lines = BufReader::new(stream.try_clone().unwrap()).lines();
    let head = format!("PUT {TOPIC} HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\n");
    stream.write_all(head.as_bytes()).unwrap();
    assert!(lines.next().unwrap().unwrap().contains("401"));
    (stream.write_all(b"{}GET /status.html HTTP/1.1\r\nHost: a\r\n\r\n")).unwrap();
    assert!(lines.any(|line| line.unwrap().contains("HTTP/1.1 200")));
}

#[test]
fn no_spelling_of_a_name_leads_into_another_tenant() {
    let guarded = Guarded::start(&[]);
    let own = "/admin/v2/namespaces/other/yard";
    assert_eq!(guarded.status("stranger", "PUT", own, Value::Null), 204);
    assert_eq!(guarded.status("owner", "PUT", TOPIC, Value::Null), 204);
    for path in [
        "persistent/other/yard/..%2F..%2Facme%2Fshop%2Forders/stats",
        "persistent/other/yard/..%252F..%252Facme%252Fshop%252Forders/stats",
        "persistent/other/..%2Facme%2Fshop/orders/stats",
        "persistent/other%2F..%2Facme/shop/orders/stats",
        "persistent/other/%2e%2e/acme/shop/orders/stats",
        "persistent/other/../acme/shop/orders/stats",
        "persistent/other/yard/../../acme/shop/orders/stats",
        "persistent/%61cme/shop/orders/stats",
        "persistent/other/yard/persistent:%2F%2Facme%2Fshop%2Forders/stats",
        "namespaces/other/..%2Facme%2Fshop",
        "namespaces/other%2F..%2Facme",
        "tenants/other%2F..%2Facme",
        "tenants/other%00acme",
    ] {
        let (status, body) =
            guarded.call("stranger", "GET", &format!("/admin/v2/{path}"), Value::Null);
        assert!(
            matches!(status, 403 | 404 | 405 | 412),
            "{path}: {status} {body}"
        );
    }
    guarded.read("owner", &format!("{TOPIC}/stats"));
    let (status, body) = guarded.call(
        "owner",
        "GET",
        "/admin/v2/namespaces/none/shop/retention",
        Value::Null,
    );
    assert!(
        status == 404 && body.contains("Tenant does not exist"),
        "{body}"
    );
}

#[test]
fn what_is_set_on_a_tenant_binds_its_admins_at_every_level() {
    let guarded = Guarded::start(&[]);
    assert_eq!(guarded.status("owner", "PUT", TOPIC, Value::Null), 204);
    let attempts = |role: &str| {
        let created = format!("{NAMESPACE}-{role}");
        let statuses = [
            guarded.status(
                role,
                "POST",
                &format!("{NAMESPACE}/maxProducersPerTopic"),
                json!(0),
            ),
            guarded.status(role, "POST", &format!("{TOPIC}/maxProducers"), json!(0)),
            guarded.status(
                role,
                "PUT",
                &created,
                json!({ "max_producers_per_topic": 0 }),
            ),
        ];
        guarded.status(role, "DELETE", &created, Value::Null);
        statuses
    };
    assert_eq!(attempts("owner"), [204; 3]);
    let on_tenant = "/admin/v2/tenants/acme/maxProducersPerTopic";
    assert_eq!(guarded.status("root", "POST", on_tenant, json!(5)), 204);
    assert_eq!(attempts("owner"), [403; 3]);
    assert_eq!(attempts("root"), [204; 3]);
}

#[test]
fn a_tenants_retention_overrules_what_its_admins_set_before() {
    let guarded = Guarded::start(&[]);
    let kept = |size: i64| json!({ "retentionTimeInMinutes": -1, "retentionSizeInMB": size });
    let set = |role, place: &str, size| {
        guarded.status(role, "POST", &format!("{place}/retention"), kept(size))
    };
    assert_eq!(guarded.status("owner", "PUT", TOPIC, Value::Null), 204);
    assert_eq!(set("owner", NAMESPACE, -1), 204);
    assert_eq!(set("root", "/admin/v2/tenants/acme", 100), 204);
    assert_eq!(
        guarded.read("owner", &format!("{TOPIC}/retention?applied=true")),
        kept(100)
    );
}

#[test]
fn a_rate_on_a_namespace_cannot_be_lifted_for_one_of_its_topics() {
    let guarded = Guarded::start(&[]);
    assert_eq!(guarded.status("owner", "PUT", TOPIC, Value::Null), 204);
    let set = |role, level: &str| {
        let none = json!({ "publishThrottlingRateInMsg": -1, "publishThrottlingRateInByte": -1 });
        guarded.status(role, "POST", &format!("{level}/publishRate"), none)
    };
    assert_eq!([set("owner", TOPIC), set("owner", NAMESPACE)], [204, 403]);
    assert_eq!(set("root", NAMESPACE), 204);
    assert_eq!([set("owner", TOPIC), set("root", TOPIC)], [403, 204]);
}

#[test]
fn a_limit_that_a_superuser_set_is_beyond_a_tenants_admins() {
    let guarded = Guarded::start(&[]);
    let quota = |bytes| json!({ "limitSize": bytes, "policy": "producer_exception" });
    let change = |role, method, place: &str, bytes| {
        guarded.status(role, method, &format!("{place}/backlogQuota"), quota(bytes))
    };
    let in_force = || {
        let quotas = guarded.read("owner", &format!("{TOPIC}/backlogQuotaMap?applied=true"));
        quotas["destination_storage"].clone()
    };
    assert_eq!(guarded.status("owner", "PUT", TOPIC, Value::Null), 204);
    assert_eq!(change("owner", "POST", TOPIC, -1), 204);
    assert_eq!(change("root", "POST", NAMESPACE, 1000), 204);
    assert_eq!(in_force(), quota(1000));
    for (method, place) in [("POST", TOPIC), ("POST", NAMESPACE), ("DELETE", NAMESPACE)] {
        assert_eq!(change("owner", method, place, -1), 403);
    }
    assert_eq!(change("root", "POST", TOPIC, 5000), 204);
    assert_eq!(in_force(), quota(5000));

    let group = "/admin/v2/resourcegroups/gold";
    assert_eq!(guarded.status("root", "PUT", group, json!({})), 204);
    let in_group = json!({ "resource_group_name": "gold" });
    assert_eq!(
        guarded.status("owner", "PUT", &format!("{NAMESPACE}2"), in_group),
        403
    );
}

#[test]
fn grants_are_read_back_as_pulsars_tools_expect_and_guard_a_subscriptions_routes() {
    let guarded = Guarded::start(&[]);
    let change = |method, route: &str, body| {
        guarded.status("owner", method, &format!("{NAMESPACE}/{route}"), body)
    };
    assert_eq!(change("POST", "permissions/clerk", json!(["read"])), 400);
    assert_eq!(
        change(
            "POST",
            "permissions/subscription/a%20b",
            json!(["clerk", "reader"])
        ),
        204
    );
    assert_eq!(
        change(
            "POST",
            "permissions/subscription/subscription",
            json!(["clerk"])
        ),
        204
    );
    assert_eq!(guarded.status("owner", "PUT", TOPIC, Value::Null), 204);
    let subscription = format!("{TOPIC}/subscription/a%2520b");
    assert_eq!(
        guarded.status("reader", "PUT", &subscription, Value::Null),
        204
    );

    assert_eq!(
        change("DELETE", "permissions/a%20b/reader", Value::Null),
        204
    );
    assert_eq!(
        change("DELETE", "permissions/subscription/clerk", Value::Null),
        204
    );
    assert_eq!(
        guarded.status("reader", "DELETE", &subscription, Value::Null),
        403
    );
    let grants = json!({ "reader": ["consume"], "writer": ["produce"] });
    assert_eq!(
        guarded.read("owner", NAMESPACE)["auth_policies"],
        json!({ "namespace_auth": grants, "subscription_auth_roles": { "a b": ["clerk"] } })
    );
}

#[test]
fn the_anonymous_role_has_what_it_is_granted_and_no_more() {
    let guarded = Guarded::start(&["--set=auth.anonymous_role=guest"]);
    let topics = format!("{NAMESPACE}/topics");
    assert_eq!(
        guarded.status("anonymous", "GET", &topics, Value::Null),
        401
    );
    let grant = format!("{NAMESPACE}/permissions/guest");
    assert_eq!(
        guarded.status("owner", "POST", &grant, json!(["consume"])),
        204
    );
    assert_eq!(guarded.read("anonymous", &topics), json!([]));
    assert_eq!(
        guarded.status("anonymous", "GET", NAMESPACE, Value::Null),
        401
    );
}
