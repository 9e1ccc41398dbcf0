//! Resource groups on one broker.

use geminga_broker::quota::ResourceGroup;
use geminga_broker::{BrokerHandle, Level, NamespaceName, TenantName, TopicName};
use serde_json::json;

use super::traffic::*;
use crate::harness::*;

pub async fn set_rates(broker: &BrokerHandle, publish: i32, dispatch: i32) {
    let group = ResourceGroup {
        publish_rate_in_msgs: Some(publish),
        dispatch_rate_in_msgs: Some(dispatch),
        ..Default::default()
    };
    (broker.put_resource_group("gold".into(), group).await).unwrap();
}

pub async fn put_tenant_in_group(broker: &BrokerHandle) {
    let tenant = Level::Tenant(TenantName::new("public").unwrap());
    (broker
        .set_policy(tenant, "resourcegroup", json!("gold"))
        .await)
        .unwrap();
}

/// A topic that the second of two shards serves, or else the first.
fn topic_on(shard: u16, namespace: &str) -> String {
    let mut names = (0..).map(|number| format!("public/{namespace}/t{number}"));
    let is_there = |name: &String| TopicName::parse(name).unwrap().slot().shard(2).0 == shard;
    names.find(is_there).unwrap()
}

#[test]
fn a_tenants_namespaces_old_and_new_share_its_groups_rates_across_shards() {
    scenario(async |server| {
        let (broker, site) = (server.broker(), Site::standalone());
        set_rates(&broker, 400_000, 100_000).await;
        put_tenant_in_group(&broker).await;
        let late = NamespaceName::parse("public/late").unwrap();
        (broker
            .create_namespace(late, Default::default(), None)
            .await)
            .unwrap();
        let topics = [topic_on(0, "default"), topic_on(1, "late")];
        let floods = topics.each_ref().map(|it| site.flood(it, entry(500, 10)));
        let drains =
            (topics.each_ref()).map(|it| site.drain(it, from_earliest("a", SubType::Shared)));
        let flows = [&floods[0], &floods[1], &drains[0], &drains[1]];
        assert_near(measure(flows, 2.0).await, [400.0, 400.0, 100.0, 100.0]);
        set_rates(&broker, 10_000, 30_000).await;
        assert_near(measure(flows, 5.0).await, [10.0, 10.0, 30.0, 30.0]);
    });
}

#[test]
fn shards_share_a_group_evenly_when_messages_come_singly() {
    scenario(async |server| {
        let (broker, site) = (server.broker(), Site::standalone());
        set_rates(&broker, 4000, -1).await;
        put_tenant_in_group(&broker).await;
        let floods =
            [0, 1].map(|shard| site.produce(&topic_on(shard, "default"), entry(1, 10), 200, 0.0));
        assert_near(measure(floods.each_ref(), 1.0).await, [2000.0, 2000.0]);
    });
}

#[test]
fn what_one_topic_cannot_use_goes_to_the_others_and_leaving_frees_them() {
    scenario(async |server| {
        let (broker, site) = (server.broker(), Site::standalone());
        let mut client = server.connect().await;
        client.ask(producer(1)).await.unwrap();
        set_rates(&broker, 300, -1).await;
        server.set_policy("resourcegroup", json!("gold")).await;
        (server.set_topic_policy("publishRate", publish_rate(20, -1))).await;
        let flows = [TOPIC, "other"].map(|it| site.flood(it, entry(1, 10)));
        assert_near(measure(flows.each_ref(), 3.0).await, [20.0, 280.0]);

        let (level, policy) = (
            Level::Namespace(topic().namespace()),
            geminga_broker::Policy::named("resourcegroup").unwrap(),
        );
        let leaving = broker.change_policy(level, policy, geminga_broker::policy::Change::Remove);
        leaving.await.unwrap();
        let [freed] = measure([&flows[1]], 0.1).await;
        assert!(freed > 1000.0, "{freed}");
    });
}

#[test]
fn many_topics_with_large_batches_get_no_burst_and_no_debt_is_lost_by_unloading() {
    scenario(async |server| {
        let (broker, site) = (server.broker(), Site::standalone());
        set_rates(&broker, 1000, -1).await;
        put_tenant_in_group(&broker).await;
        let flows: [_; 40] =
            std::array::from_fn(|it| site.produce(&format!("t{it}"), entry(200, 10), 2, 0.0));
        let unload = async {
            for _ in 0..5 {
                seconds(2.0).await;
                (broker.unload_namespace(topic().namespace(), None).await).unwrap();
            }
        };
        let (rates, ()) = futures::join!(measure(flows.each_ref(), 12.0), unload);
        assert_near([rates.iter().sum()], [5.0]);
    });
}
