use prost::Message as _;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::*;
use geminga_netproto::client::MessageId;
use geminga_netproto::pulsar::proto::KeyValue;

const RECORD: &str = r#"{"type":"record","name":"Order","fields":[
    {"name":"id","type":"int"},{"name":"note","type":["null","string"]}]}"#;

const PROTO: &str = r#"
    syntax = "proto3";
    package shop;
    enum State { NEW = 0; PAID = 1; }
    message Order {
        message Line { string item = 1; }
        int32 id = 1;
        repeated sint64 changes = 2;
        State state = 3;
        map<int32, Line> lines = 4;
        Order parent = 5;
        bytes token = 6;
        double price = 7;
    }"#;

const ORDER: &[u8] = b"\x08\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01\x12\x02\x01\x04\x18\x01\
    \x22\x07\x08\x07\x12\x03\x0a\x01x\x22\x00\x2a\x02\x08\x02\x2a\x02\x18\x09\x32\x01\xff\
    \x39\0\0\0\0\0\0\xf8\x3f\x10\x06\x48\x05";

fn schema(kind: SchemaType, data: impl AsRef<[u8]>, properties: &[(&str, &str)]) -> client::Schema {
    let property = |&(key, value): &(&str, &str)| KeyValue {
        key: key.into(),
        value: value.into(),
    };
    client::Schema {
        name: String::new(),
        schema_data: data.as_ref().into(),
        r#type: kind.into(),
        properties: properties.iter().map(property).collect(),
    }
}

fn decoder(kind: SchemaType, data: impl AsRef<[u8]>, properties: &[(&str, &str)]) -> Decoder {
    Decoder::new(&schema(kind, data, properties), false).unwrap()
}

fn descriptors(source: &str) -> Vec<u8> {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("shop.proto"), source).unwrap();
    let set = protox::compile(["shop.proto"], [directory.path()]);
    set.unwrap().encode_to_vec()
}

fn native_schema(descriptors: &[u8]) -> client::Schema {
    let data = json!({
        "fileDescriptorSet": BASE64_STANDARD.encode(descriptors),
        "rootMessageTypeName": "shop.Order",
        "rootFileDescriptorName": "shop.proto",
    });
    schema(SchemaType::ProtobufNative, data.to_string(), &[])
}

fn native(source: &str) -> Decoder {
    Decoder::new(&native_schema(&descriptors(source)), false).unwrap()
}

fn pair(key: &[u8], value: &[u8]) -> Vec<u8> {
    let length = |part: &[u8]| (part.len() as u32).to_be_bytes();
    [&length(key), key, &length(value), value].concat()
}

fn key_value(encoding: &str) -> Decoder {
    let properties = [
        ("key.schema.type", "INT16"),
        ("value.schema.type", "AVRO"),
        ("kv.encoding.type", encoding),
    ];
    decoder(
        SchemaType::KeyValue,
        pair(b"", RECORD.as_bytes()),
        &properties,
    )
}

fn message(payload: &[u8]) -> Message {
    Message {
        id: MessageId::EARLIEST,
        batch: None,
        redelivery_count: 0,
        key: Some("AAc=".into()),
        key_is_base64: true,
        is_null: false,
        event_time: None,
        properties: Vec::new(),
        payload: payload.to_vec().into(),
    }
}

fn show(decoder: &Decoder, payload: &[u8]) -> Result<String, String> {
    decoder
        .decode_message(&message(payload))
        .map(Decoded::into_json)
}

#[test]
fn primitives_read_as_java_writes_them() {
    use SchemaType::*;
    let longs = |values: &[i64]| values.iter().flat_map(|it| it.to_be_bytes()).collect();
    let instant = [longs(&[951_782_400]), vec![0, 0, 0, 5]].concat();
    for (kind, payload, expected) in [
        (String, "é\n".into(), r#""é\n""#),
        (Bool, vec![1], "true"),
        (Int8, vec![0xff], "-1"),
        (Int16, vec![1, 2], "258"),
        (Int32, vec![0xff, 0xff, 0xff, 0], "-256"),
        (Int64, longs(&[i64::MIN]), "-9223372036854775808"),
        (Float, 0.1f32.to_be_bytes().into(), "0.1"),
        (Double, f64::NAN.to_be_bytes().into(), r#""NaN""#),
        (Timestamp, longs(&[-1]), r#""1969-12-31T23:59:59.999Z""#),
        (Instant, instant, r#""2000-02-29T00:00:00.000000005Z""#),
        (LocalDate, longs(&[-25_508]), r#""1900-03-01""#),
        (LocalTime, longs(&[3_661_000_000_000]), r#""01:01:01""#),
        (
            LocalDateTime,
            longs(&[31, 1000]),
            r#""1970-02-01T00:00:00.000001""#,
        ),
        (Int32, vec![], "null"),
    ] {
        assert_eq!(show(&decoder(kind, "", &[]), &payload).unwrap(), expected);
    }
    let of_go = Decoder::new(&schema(Int16, "", &[]), true).unwrap();
    assert_eq!(show(&of_go, &[1, 2]).unwrap(), "513");
    assert_eq!(
        show(&of_go, &[1]).unwrap_err(),
        "INT16 takes 2 bytes, and it has 1"
    );
}

#[test]
fn records_and_pairs_become_one_line_of_json() {
    let json = decoder(SchemaType::Json, RECORD, &[]);
    assert_eq!(
        show(&json, b"{\r\n  \"a\": \"b \"\n}\n").unwrap(),
        r#"{"a": "b "}"#
    );
    assert!(show(&json, b"{").unwrap_err().contains("not JSON"));

    let (avro, both) = (b"\x04\x02\x02x", r#"{"key":7,"value":{"id":2,"note":"x"}}"#);
    assert_eq!(
        show(&key_value("INLINE"), &pair(&[0, 7], avro)).unwrap(),
        both
    );
    let separated = key_value("SEPARATED");
    assert_eq!(show(&separated, avro).unwrap(), both);
    assert_eq!(show(&separated, b"").unwrap(), r#"{"key":7,"value":null}"#);
    assert!(
        show(&separated, b"\x04")
            .unwrap_err()
            .starts_with("the value: ")
    );
}

#[test]
fn protobuf_fields_go_by_name_where_the_schema_has_one() {
    assert_eq!(
        show(&native(PROTO), ORDER).unwrap(),
        r#"{"id":-1,"changes":[-1,2,3],"state":"PAID","lines":{"7":{"item":"x"},"0":{}},"#
            .to_owned()
            + r#""parent":{"id":2,"state":9},"token":"/w==","price":1.5,"9":5}"#
    );
    let payload = b"\x08\x05\x12\x02hi\x1a\x02\x08\x01";
    let listed = r#"[{"number":2,"name":"note","type":"STRING","label":"LABEL_OPTIONAL","definition":null}]"#;
    let of_java = decoder(
        SchemaType::Protobuf,
        RECORD,
        &[("__PARSING_INFO__", listed)],
    );
    assert_eq!(
        show(&of_java, payload).unwrap(),
        r#"{"1":5,"note":"hi","3":{"1":1}}"#
    );
    let of_go = decoder(SchemaType::Protobuf, RECORD, &[]);
    assert_eq!(
        show(&of_go, payload).unwrap(),
        r#"{"1":5,"2":"hi","3":{"1":1}}"#
    );
}

#[test]
fn depth_and_expansion_are_bounded() {
    let nested = (0..1000).fold(Vec::new(), |inner, _| {
        let mut outer = Vec::new();
        prost::encoding::bytes::encode(5, &inner, &mut outer);
        outer
    });
    assert!(
        show(&native(PROTO), &nested)
            .unwrap_err()
            .contains("nested")
    );

    let name = "N".repeat(10_000);
    let source = format!(
        "syntax = 'proto3'; package shop; enum E {{ {name} = 0; }} message Order {{ repeated E e = 1; }}"
    );
    assert!(
        show(&native(&source), &b"\x08\x00".repeat(1000))
            .unwrap_err()
            .contains("too large")
    );

    assert!(
        show(
            &decoder(SchemaType::Json, RECORD, &[]),
            &b"[".repeat(1 << 20)
        )
        .is_err()
    );
}

#[test]
fn damaged_schemas_and_payloads_give_json_or_an_error() {
    let mut random = SmallRng::seed_from_u64(0);
    let mut damaged = |bytes: &[u8]| {
        let mut bytes = bytes.to_vec();
        for _ in 0..random.random_range(0..4) {
            let at = random.random_range(0..bytes.len());
            bytes[at] = random.random::<u8>() >> random.random_range(0..6);
        }
        bytes
    };
    let (set, inline) = (descriptors(PROTO), key_value("INLINE"));
    let dates = decoder(SchemaType::LocalDateTime, "", &[]);
    let mut decoded = 0;
    for _ in 0..2000 {
        let native = Decoder::new(&native_schema(&damaged(&set)), false);
        let outcomes = [
            native.and_then(|native| show(&native, &damaged(ORDER))),
            show(&inline, &damaged(&pair(&[0, 7], b"\x04\x02\x02x"))),
            show(&dates, &damaged(&[0x7f; 16])),
        ];
        for json in outcomes.into_iter().flatten() {
            serde_json::from_str::<IgnoredAny>(&json).expect(&json);
            decoded += 1;
        }
    }
    assert!(decoded > 2000);
}
