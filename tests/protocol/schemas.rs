//! The schema registry, as producers and consumers meet it.

use std::time::Duration;

use futures::future::join_all;
use geminga_broker::{TopicDefinition, TopicName};
use geminga_coord::simulated::Faults;
use geminga_shard::time;
use serde_json::json;

use crate::harness::*;

const REFUSED: ServerError = ServerError::IncompatibleSchema;

/// A record with a field for each letter. A capital has no default.
fn record(letters: &str) -> Schema {
    let field = |letter: char| match letter {
        'A'..='Z' => json!({"name": letter.to_ascii_lowercase(), "type": "int"}),
        _ => json!({"name": letter, "type": "int", "default": 0}),
    };
    let fields: Vec<_> = letters.chars().map(field).collect();
    let record = json!({"type": "record", "name": "Order", "fields": fields});
    typed(schema::Type::Avro, record.to_string())
}

fn typed(kind: schema::Type, data: impl Into<Vec<u8>>) -> Schema {
    Schema {
        r#type: kind.into(),
        schema_data: data.into(),
        ..Default::default()
    }
}

fn name(topic: &str) -> TopicName {
    TopicName::parse(topic).unwrap()
}

/// `None` for the empty version.
fn number(version: &[u8]) -> Option<u64> {
    (!version.is_empty()).then(|| u64::from_be_bytes(version.try_into().unwrap()))
}

async fn create(server: &Server, topic: &str, partitions: u32) {
    let definition = TopicDefinition {
        partitions,
        ..Default::default()
    };
    server
        .broker()
        .create_topic(name(topic), definition)
        .await
        .unwrap();
}

async fn upload(server: &Server, topic: &str, schema: Schema) -> u64 {
    let schema = geminga_broker::schema::Schema::from_wire(&schema).unwrap();
    server
        .broker()
        .upload_schema(name(topic), schema)
        .await
        .unwrap()
        .0
}

/// Opens a producer and closes it again. Returns the version that it was given.
async fn produce(
    client: &mut Client,
    topic: &str,
    schema: impl Into<Option<Schema>>,
) -> Result<Option<u64>, ServerError> {
    let open = CommandProducer {
        topic: topic.into(),
        schema: schema.into(),
        ..producer(9)
    };
    let Command::ProducerSuccess(success) = client.ask(open).await? else {
        panic!("no PRODUCER_SUCCESS")
    };
    let close = CommandCloseProducer {
        producer_id: 9,
        ..Default::default()
    };
    client.ask(close).await.unwrap();
    Ok(number(&success.schema_version.unwrap()))
}

/// Subscribes, and closes the consumer again.
async fn consume(client: &mut Client, topic: &str, schema: Schema) -> Result<(), ServerError> {
    let subscribe = CommandSubscribe {
        topic: topic.into(),
        schema: Some(schema),
        ..subscription(9, SubType::Shared)
    };
    client.ask(subscribe).await?;
    client.close_consumer(9).await;
    Ok(())
}

async fn register(
    client: &mut Client,
    topic: &str,
    schema: Schema,
) -> Result<Option<u64>, ServerError> {
    let command = CommandGetOrCreateSchema {
        topic: topic.into(),
        schema,
        ..Default::default()
    };
    let Ok(Command::GetOrCreateSchemaResponse(response)) = client.ask(command).await else {
        panic!("no GET_OR_CREATE_SCHEMA_RESPONSE")
    };
    match response.error_code {
        Some(_) => Err(response.error_code()),
        None => Ok(number(response.schema_version())),
    }
}

async fn fetch(client: &mut Client, version: Option<&[u8]>) -> Result<(u64, Schema), ServerError> {
    let command = CommandGetSchema {
        topic: TOPIC.into(),
        schema_version: version.map(Vec::from),
        ..Default::default()
    };
    let Ok(Command::GetSchemaResponse(response)) = client.ask(command).await else {
        panic!("no GET_SCHEMA_RESPONSE")
    };
    let found = response.schema.clone().ok_or(response.error_code())?;
    assert_eq!(found.name, "public/default/orders");
    Ok((
        number(response.schema_version()).unwrap(),
        Schema {
            name: String::new(),
            ..found
        },
    ))
}

#[test]
fn partitions_share_one_history_that_survives_a_restart() {
    scenario(async |server| {
        create(server, TOPIC, 2).await;
        let [first, second] = ["orders-partition-0", "orders-partition-1"];
        let mut client = server.connect().await;
        assert_eq!(
            fetch(&mut client, None).await,
            Err(ServerError::TopicNotFound)
        );
        let properties = vec![KeyValue {
            key: "__alwaysAllowNull".into(),
            value: "true".into(),
        }];
        let oldest = Schema {
            properties,
            ..record("A")
        };
        assert_eq!(
            produce(&mut client, first, oldest.clone()).await,
            Ok(Some(0))
        );
        assert_eq!(
            register(&mut client, second, record("Ab")).await,
            Ok(Some(1))
        );

        server.restart().await;
        let mut client = server.connect().await;
        let mut spaced = record("A");
        spaced.schema_data.insert(1, b'\n');
        assert_eq!(produce(&mut client, second, spaced).await, Ok(Some(0)));
        assert_eq!(fetch(&mut client, Some(&[0; 8])).await, Ok((0, oldest)));
        assert_eq!(fetch(&mut client, None).await, Ok((1, record("Ab"))));
        assert_eq!(
            fetch(&mut client, Some(&[0xff; 8])).await,
            Err(ServerError::TopicNotFound)
        );
        assert_eq!(fetch(&mut client, Some(&[])).await, Err(REFUSED));
        assert_eq!(
            register(&mut client, "absent", record("A")).await,
            Err(ServerError::TopicNotFound)
        );
        assert_eq!(
            produce(
                &mut client,
                first,
                typed(schema::Type::Avro, "[".repeat(9999))
            )
            .await,
            Err(REFUSED)
        );
    });
}

#[test]
fn each_strategy_admits_the_producers_and_consumers_that_it_should() {
    // The versions are "A" and then "B". A record reads another that has all its capitals.
    const OFFERS: &str = "A c AB aB bC b ab string";
    let offer = |letters| match letters {
        "string" => typed(schema::Type::String, ""),
        _ => record(letters),
    };
    scenario(async |server| {
        let mut client = server.connect().await;
        for (strategy, producers, consumers) in [
            ("ALWAYS_COMPATIBLE", OFFERS, OFFERS),
            ("ALWAYS_INCOMPATIBLE", "A", "A"),
            ("BACKWARD", "A c aB b ab", "c aB b ab"),
            ("FORWARD", "A AB aB bC b ab", "c aB b ab"),
            ("FULL", "A aB b ab", "c aB b ab"),
            ("BACKWARD_TRANSITIVE", "A c b ab", "c b ab"),
            ("FORWARD_TRANSITIVE", "A AB aB ab", "c aB b ab"),
            ("FULL_TRANSITIVE", "A ab", "ab"),
        ] {
            let mut admitted = [Vec::new(), Vec::new()];
            for letters in OFFERS.split(' ') {
                server
                    .broker()
                    .delete_schemas(topic(), false)
                    .await
                    .unwrap();
                server
                    .set_policy("schemaCompatibilityStrategy", json!("ALWAYS_COMPATIBLE"))
                    .await;
                upload(server, TOPIC, record("A")).await;
                upload(server, TOPIC, record("B")).await;
                server
                    .set_policy("schemaCompatibilityStrategy", json!(strategy))
                    .await;
                let consumer = consume(&mut client, TOPIC, offer(letters)).await;
                let producer = produce(&mut client, TOPIC, offer(letters)).await.map(drop);
                for (names, verdict) in admitted.iter_mut().zip([producer, consumer]) {
                    match verdict {
                        Ok(()) => names.push(letters),
                        Err(code) => assert_eq!(code, REFUSED),
                    }
                }
            }
            assert_eq!(
                admitted.map(|names| names.join(" ")),
                [producers, consumers],
                "{strategy}"
            );
        }
    });
}

#[test]
fn a_consumer_gives_its_schema_only_to_a_blank_topic() {
    scenario(async |server| {
        let mut client = server.connect().await;
        client.publish([plain()]).await;
        assert_eq!(consume(&mut client, TOPIC, record("A")).await, Err(REFUSED));
        for kind in [schema::Type::AutoConsume, schema::Type::None] {
            assert_eq!(consume(&mut client, TOPIC, typed(kind, "")).await, Ok(()));
        }
        assert_eq!(
            fetch(&mut client, None).await,
            Err(ServerError::TopicNotFound)
        );

        assert_eq!(consume(&mut client, "blank", record("A")).await, Ok(()));
        assert_eq!(consume(&mut client, "blank", record("Ab")).await, Ok(()));
        assert_eq!(
            produce(&mut client, "blank", record("Ac")).await,
            Ok(Some(1))
        );
        assert_eq!(
            produce(&mut client, "blank", record("A")).await,
            Ok(Some(0))
        );

        // A subscription that has nothing to read does not make a topic used.
        assert_eq!(
            consume(&mut client, "waiting", typed(schema::Type::None, "")).await,
            Ok(())
        );
        assert_eq!(consume(&mut client, "waiting", record("A")).await, Ok(()));
    });
}

#[test]
fn policies_keep_out_new_schemas_and_producers_without_one() {
    scenario(async |server| {
        let mut client = server.connect().await;
        let bytes = || typed(schema::Type::None, "");
        assert_eq!(produce(&mut client, "bytes", bytes()).await, Ok(Some(0)));
        server
            .set_policy("isAllowAutoUpdateSchema", json!(false))
            .await;
        assert_eq!(produce(&mut client, TOPIC, record("A")).await, Err(REFUSED));
        assert_eq!(consume(&mut client, TOPIC, record("A")).await, Err(REFUSED));
        assert_eq!(upload(server, TOPIC, record("A")).await, 0);
        assert_eq!(produce(&mut client, TOPIC, record("A")).await, Ok(Some(0)));
        assert_eq!(
            register(&mut client, TOPIC, record("Ab")).await,
            Err(REFUSED)
        );

        assert_eq!(produce(&mut client, TOPIC, None).await, Ok(None));
        assert_eq!(register(&mut client, TOPIC, bytes()).await, Ok(None));
        server
            .set_policy("schemaValidationEnforced", json!(true))
            .await;
        assert_eq!(produce(&mut client, TOPIC, None).await, Err(REFUSED));
        assert_eq!(register(&mut client, TOPIC, bytes()).await, Err(REFUSED));
        assert_eq!(produce(&mut client, "without", None).await, Ok(None));
    });
}

#[test]
fn rivals_get_one_version_for_each_schema_though_metadata_falters() {
    scenario(async |server| {
        create(server, TOPIC, 4).await;
        server.metadata.set_faults(Faults {
            unknown_percent: 30,
            ..Faults::default()
        });
        let offers = ["a", "b", "c", "d", "e", "a", "b", "c", "d", "e"];
        let rival = async |(index, letters): (usize, &str)| {
            let mut client = server.connect_to(index as u16 % 2).await;
            let partition = format!("orders-partition-{}", index % 4);
            register(&mut client, &partition, record(letters))
                .await
                .unwrap()
                .unwrap()
        };
        let versions = join_all(offers.into_iter().enumerate().map(rival)).await;
        server.metadata.set_faults(Faults::default());
        assert_eq!(versions[..5], versions[5..]);
        let mut client = server.connect().await;
        for (version, letters) in versions.into_iter().zip(offers) {
            let found = fetch(&mut client, Some(&version.to_be_bytes())).await;
            assert_eq!(found, Ok((version, record(letters))));
        }
        assert_eq!(fetch(&mut client, None).await.unwrap().0, 4);
    });
}

#[test]
fn a_number_is_used_again_only_once_its_topic_is_gone() {
    scenario(async |server| {
        let (broker, mut client) = (server.broker(), server.connect().await);
        let text = || typed(schema::Type::String, "");
        assert_eq!(produce(&mut client, TOPIC, record("A")).await, Ok(Some(0)));
        for (force, next) in [(false, 2), (true, 4)] {
            broker.delete_schemas(topic(), force).await.unwrap();
            assert_eq!(
                fetch(&mut client, Some(&[0; 8])).await,
                Err(ServerError::TopicNotFound)
            );
            assert_eq!(produce(&mut client, TOPIC, text()).await, Ok(Some(next)));
        }

        // A namesake in the other domain shares the history, and leaves it behind.
        let namesake = "non-persistent://public/default/orders";
        assert_eq!(produce(&mut client, namesake, text()).await, Ok(Some(4)));
        broker.delete_topic(name(namesake), false).await.unwrap();
        assert_eq!(fetch(&mut client, None).await, Ok((4, text())));

        // More versions than one transaction can delete.
        server
            .set_policy("schemaCompatibilityStrategy", json!("ALWAYS_COMPATIBLE"))
            .await;
        for index in 0..130 {
            upload(
                server,
                TOPIC,
                typed(schema::Type::External, index.to_string()),
            )
            .await;
        }
        broker.delete_topic(topic(), false).await.unwrap();
        assert_eq!(
            server.metadata.metadata().list_all("/schema").await,
            Ok(Vec::new())
        );
        assert_eq!(produce(&mut client, TOPIC, record("B")).await, Ok(Some(0)));
    });
}

#[test]
fn namesakes_that_are_deleted_together_leave_no_history_behind() {
    scenario(async |server| {
        let (broker, mut client) = (server.broker(), server.connect().await);
        let both = [TOPIC, "non-persistent://public/default/orders"];
        for topic in both {
            assert_eq!(produce(&mut client, topic, record("A")).await, Ok(Some(0)));
        }
        drop(client);
        for topic in both {
            broker.begin_deletion(name(topic)).await.unwrap();
            broker.erase_partition(name(topic)).await.unwrap();
        }
        // The other may be past this step already, and so cannot be relied on.
        broker.finish_deletion(topic()).await.unwrap();
        let left = server.metadata.metadata().list_all("/schema").await;
        assert_eq!(left, Ok(Vec::new()));
    });
}

#[test]
fn a_client_that_does_not_read_cannot_have_schemas_pile_up() {
    scenario(async |server| {
        let large = typed(schema::Type::External, vec![0; 500 << 10]);
        upload(server, TOPIC, large.clone()).await;
        let ask = CommandGetSchema {
            topic: TOPIC.into(),
            ..Default::default()
        };
        // Some simulated sockets are too small for the requests that the server leaves unread.
        let mut client = loop {
            let mut client = server.connect().await;
            let asking = async {
                for _ in 0..200 {
                    client.tell(ask.clone()).await;
                }
            };
            if time::timeout(Duration::from_secs(5), asking).await.is_ok() {
                break client;
            }
        };
        time::sleep(Duration::from_secs(1)).await;
        let mut served = 0;
        for _ in 0..200 {
            let Command::GetSchemaResponse(response) = client.answer().await else {
                panic!("no GET_SCHEMA_RESPONSE")
            };
            served += usize::from(response.schema.is_some());
        }
        assert!((1..100).contains(&served), "{served}");
        assert_eq!(fetch(&mut client, None).await, Ok((0, large)));
    });
}
