//! Makes the topics ready, and finds their partitions.

use std::thread;

use anyhow::{Context, bail, ensure};
use futures::stream::{self, StreamExt, TryStreamExt};
use geminga_netproto::client::Client;
use geminga_remote::Http;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::http::{Method, StatusCode};

use super::Args;

/// How many topics a CPU asks about, opens or closes at once. Those that open together share their
/// metadata writes, and this is well below the 5,000 loads that Pulsar allows.
pub const AT_ONCE: usize = 512;

/// Each request over HTTP takes a thread and a connection.
const CREATED_AT_ONCE: usize = 16;

/// Creates partitioned topics if they were asked for, which only the HTTP interface can do.
pub fn create(args: &Args) -> anyhow::Result<()> {
    let (Some(partitions), Some(admin_url)) = (args.partitions, &args.admin_url) else {
        return Ok(());
    };
    let http = Http::new(admin_url, &args.remote, args.timeout)?;
    let create_one = |topic: &String| {
        let path = format!("/admin/v2/{}/partitions", admin_path(topic)?);
        let answer = http.exchange(&Method::PUT, &path, &partitions.to_string());
        let outcome = answer.map_err(Into::into).and_then(|answer| {
            let status = answer.status();
            // One that exists already has its partitions counted next.
            ensure!(
                status.is_success() || status == StatusCode::CONFLICT,
                "it answered {status}"
            );
            Ok(())
        });
        outcome.with_context(|| format!("cannot create {topic:?} at {admin_url:?}"))
    };
    let topics = args.topic_names();
    thread::scope(|scope| {
        let threads: Vec<_> = topics
            .chunks(topics.len().div_ceil(CREATED_AT_ONCE))
            .map(|share| scope.spawn(move || share.iter().try_for_each(create_one)))
            .collect();
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().expect("a request does not panic"))
    })
}

fn admin_path(topic: &str) -> anyhow::Result<String> {
    let (domain, name) = topic.split_once("://").unwrap_or(("persistent", topic));
    let parts = match name.split('/').collect::<Vec<_>>()[..] {
        [local] => [domain, "public", "default", local],
        [tenant, namespace, local] => [domain, tenant, namespace, local],
        _ => bail!("the topic {topic:?} must have the form NAME or TENANT/NAMESPACE/NAME"),
    };
    const ESCAPED: &percent_encoding::AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
    Ok(parts
        .map(|part| utf8_percent_encode(part, ESCAPED).to_string())
        .join("/"))
}

/// The name of every partition of every topic, counting a plain topic as one.
pub async fn partitions(args: &Args) -> anyhow::Result<Vec<String>> {
    let client = Client::new(&args.url, args.client_config())?;
    let ask = async |topic: String| {
        let partitions = client.partition_topics(&topic).await?;
        if let Some(wanted) = args.partitions {
            ensure!(
                partitions.len() == wanted.get() as usize && partitions[0] != topic,
                "{topic:?} exists, but not with {wanted} partitions; choose another --topic"
            );
        }
        Ok(partitions)
    };
    let asking = stream::iter(args.topic_names()).map(&ask);
    asking.buffered(AT_ONCE).try_concat().await
}

#[cfg(test)]
mod tests {
    use super::admin_path;

    #[test]
    fn a_topic_name_stays_one_path_segment() {
        assert_eq!(
            admin_path("a-1?x").unwrap(),
            "persistent/public/default/a-1%3Fx"
        );
        assert_eq!(
            admin_path("persistent://t/n/..").unwrap(),
            "persistent/t/n/%2E%2E"
        );
        assert!(admin_path("t/n").is_err());
    }
}
