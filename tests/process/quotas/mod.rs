//! The routes of rates, backlog quotas and resource groups.

use geminga_netproto::client::{ClientError, ConsumerOptions, ProducerOptions, ServerError};
use serde_json::{Value, json};

use crate::policies::{ask, expect, get};
use crate::support::{Server, publish, run, scratch, standalone};

const TENANT: &str = "tenants/public";
const NAMESPACE: &str = "namespaces/public/default";
const TOPIC: &str = "persistent/public/default/t";

/// Each request is `METHOD PATH [BODY]`.
#[track_caller]
fn all(server: &Server, status: u16, requests: &[String]) {
    for request in requests {
        expect(server, &[(status, request)]);
    }
}

#[test]
fn rates_read_back_at_each_level_and_among_a_namespaces_policies() {
    let data = scratch();
    let server = Server::start(&mut standalone(&data));
    let dispatch = json!({
        "dispatchThrottlingRateInMsg": 100, "dispatchThrottlingRateInByte": 5_000_000_000_u64,
        "ratePeriodInSecond": 30, "relativeToPublishRate": true,
    });
    let publish = json!({ "publishThrottlingRateInMsg": 7, "publishThrottlingRateInByte": -1 });
    let subscribe = json!({ "subscribeThrottlingRatePerConsumer": 3, "ratePeriodInSecond": 60 });
    all(&server, 204, &[format!("PUT {TOPIC}/partitions 2")]);
    for (index, (route, field, rate)) in [
        ("publishRate", "publishMaxMessageRate", &publish),
        ("dispatchRate", "topicDispatchRate", &dispatch),
        (
            "subscriptionDispatchRate",
            "subscriptionDispatchRate",
            &dispatch,
        ),
        (
            "replicatorDispatchRate",
            "replicatorDispatchRate",
            &dispatch,
        ),
        ("subscribeRate", "clusterSubscribeRate", &subscribe),
    ]
    .into_iter()
    .enumerate()
    {
        for path in [TENANT, NAMESPACE, TOPIC].map(|level| format!("{level}/{route}")) {
            all(&server, 204, &[format!("POST {path} {rate}")]);
            assert_eq!(get(&server, &path), *rate);
            assert_eq!(
                get(&server, &format!("{TOPIC}/{route}?applied=true")),
                *rate
            );
            all(
                &server,
                204,
                &[format!("DELETE {path}"), format!("GET {path}")],
            );
        }
        let created = format!("{NAMESPACE}{index}");
        let policies = |cluster: &str| json!({ field: { cluster: rate } });
        all(
            &server,
            400,
            &[format!("PUT {created} {}", policies("west"))],
        );
        all(
            &server,
            204,
            &[format!("PUT {created} {}", policies("standalone"))],
        );
        assert_eq!(get(&server, &format!("{created}/{route}")), *rate);
        assert_eq!(get(&server, &created)[field]["standalone"], *rate);
    }
    for (status, rest) in [
        (400, r#"publishRate {"publishRate": 5}"#),
        (400, r#"publishRate {"publishThrottlingRateInMsg": 0.5}"#),
        (
            400,
            r#"publishRate {"publishThrottlingRateInMsg": 3000000000}"#,
        ),
        (400, "dispatchRate"),
        (412, r#"dispatchRate {"ratePeriodInSecond": -1}"#),
        (412, r#"subscriptionTypesEnabled ["shared"]"#),
    ] {
        all(&server, status, &[format!("POST {NAMESPACE}/{rest}")]);
    }
    server.stop();
}

#[test]
fn backlog_quotas_are_taken_as_tools_send_them_and_stay_below_retention() {
    let data = scratch();
    let server = Server::start(&mut standalone(&data));
    let (size, age) = ("backlogQuota", "backlogQuota?backlogQuotaType=message_age");
    let post = |status, level: &str, route: &str, body: Value| {
        all(&server, status, &[format!("POST {level}/{route} {body}")]);
    };
    let quota = |bytes: i64, seconds: i64| json!({ "limitSize": bytes, "limitTime": seconds, "policy": "producer_exception" });
    let retention =
        |minutes, mib| json!({ "retentionTimeInMinutes": minutes, "retentionSizeInMB": mib });
    post(400, NAMESPACE, size, json!({ "limitSize": 5 }));
    post(
        400,
        NAMESPACE,
        size,
        json!({ "limitSize": "10G", "policy": "producer_exception" }),
    );
    post(
        400,
        NAMESPACE,
        "backlogQuota?backlogQuotaType=count",
        quota(1, 1),
    );
    post(
        412,
        NAMESPACE,
        size,
        json!({ "limitTime": 5, "policy": "producer_exception" }),
    );

    post(204, NAMESPACE, "retention", retention(10, 1));
    post(412, NAMESPACE, size, quota(1 << 20, -1));
    post(412, NAMESPACE, age, quota(-1, 600));
    post(204, NAMESPACE, age, quota(-1, 599));
    post(412, NAMESPACE, "retention", retention(9, 1));
    all(&server, 204, &[format!("PUT {TOPIC}")]);
    post(412, TOPIC, size, quota(1 << 20, -1));
    post(
        204,
        TOPIC,
        size,
        json!({ "limit": "1", "policy": "producer_exception" }),
    );
    assert_eq!(
        get(&server, &format!("{TOPIC}/backlogQuotaMap?applied=true")),
        json!({
            "destination_storage": { "limitSize": 1, "policy": "producer_exception" },
            "message_age": quota(-1, 599),
        })
    );

    publish(&server, "t", ["more than one byte"]);
    let refusal = run(async {
        let client = server.client();
        let backlogged = ConsumerOptions {
            start: geminga_netproto::client::Start::Earliest,
            ..ConsumerOptions::new("idle")
        };
        let _consumer = client.subscribe("t", backlogged).await.unwrap();
        client.producer("t", ProducerOptions::default()).await.err()
    });
    let code = refusal.as_ref().and_then(ClientError::code);
    assert_eq!(
        code,
        Some(ServerError::ProducerBlockedQuotaExceededException)
    );
    all(
        &server,
        204,
        &[
            format!("DELETE {TOPIC}/{size}"),
            format!("DELETE {NAMESPACE}/{age}"),
        ],
    );
    assert_eq!(
        get(&server, &format!("{NAMESPACE}/backlogQuotaMap")),
        json!({})
    );
    publish(&server, "t", ["there is room again"]);
    server.stop();
}

#[test]
fn a_resource_group_outlasts_a_restart_and_cannot_go_while_it_has_members() {
    const GROUP: &str = "resourcegroups/gold";
    let data = scratch();
    let server = Server::start(&mut standalone(&data));
    let (join, leave) = (
        |level| format!("POST {level}/resourcegroup/gold"),
        |level| format!("DELETE {level}/resourcegroup"),
    );
    all(
        &server,
        404,
        &[format!("GET {GROUP}"), format!("DELETE {GROUP}")],
    );
    all(
        &server,
        400,
        &[
            format!("PUT {GROUP}"),
            format!(r#"PUT {GROUP} {{"rate": 1}}"#),
        ],
    );
    let born_in_it = format!(r#"PUT {NAMESPACE}2 {{"resource_group_name": "gold"}}"#);
    all(
        &server,
        412,
        &[
            join(TENANT),
            born_in_it,
            "PUT resourcegroups/a%2Fb {}".into(),
        ],
    );
    all(
        &server,
        204,
        &[
            format!(r#"PUT {GROUP} {{"publishRateInMsgs": 5, "dispatchRateInBytes": 9}}"#),
            format!(r#"PUT {GROUP} {{"publishRateInMsgs": 6, "dispatchRateInBytes": null}}"#),
            format!("GET {NAMESPACE}/resourcegroup"),
            join(TENANT),
            join(NAMESPACE),
            format!("PUT {NAMESPACE}2"),
        ],
    );
    server.stop();

    let server = Server::start(&mut standalone(&data));
    assert_eq!(get(&server, "resourcegroups"), json!(["gold"]));
    assert_eq!(
        get(&server, GROUP),
        json!({
            "publishRateInMsgs": 6, "publishRateInBytes": -1,
            "dispatchRateInMsgs": -1, "dispatchRateInBytes": 9,
        })
    );
    let inherited = ask(&server, "GET", &format!("{NAMESPACE}2/resourcegroup"), "");
    assert_eq!(inherited, (200, "gold".into()));
    assert_eq!(
        get(&server, &format!("{NAMESPACE}2"))["resource_group_name"],
        "gold"
    );
    for level in [TENANT, NAMESPACE] {
        all(&server, 412, &[format!("DELETE {GROUP}")]);
        all(&server, 204, &[leave(level)]);
    }
    all(&server, 204, &[format!("DELETE {GROUP}")]);
    assert_eq!(get(&server, "resourcegroups"), json!([]));
    server.stop();
}
