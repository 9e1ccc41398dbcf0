mod properties;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use super::json::DEPTH_MAX;
use super::*;

fn schema(kind: SchemaType, data: impl Into<Vec<u8>>) -> Schema {
    Schema {
        kind,
        data: data.into(),
        properties: BTreeMap::new(),
    }
}

fn avro(json: &Value) -> Definition {
    validate(&schema(SchemaType::Avro, json.to_string())).unwrap()
}

fn refusal(schema: &Schema) -> String {
    validate(schema).unwrap_err().to_string()
}

fn record(name: &str, fields: Value) -> Value {
    json!({"type": "record", "name": name, "fields": fields})
}

fn holding(kind: Value) -> Value {
    record("R", json!([{"name": "a", "type": kind}]))
}

fn reads(reader: &Value, writer: &Value) -> Result<(), String> {
    check_readable(&avro(reader), &avro(writer))
}

fn key_value(types: [&str; 2], text: &str) -> Result<Schema, BrokerError> {
    let names = ["key.schema.type", "value.schema.type"].map(String::from);
    Schema::from_text(
        "KEY_VALUE",
        text,
        names.into_iter().zip(types.map(String::from)).collect(),
    )
}

/// A length-delimited Protobuf field.
fn delimited(tag: u32, body: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoded = Vec::new();
    prost::encoding::bytes::encode(tag, &body.as_ref().to_vec(), &mut encoded);
    encoded
}

/// `shop.proto`, with `shop.Order` and `shop.Order.Line`, and the file that it imports.
fn shop_files() -> [Vec<u8>; 2] {
    let order = [delimited(1, "Order"), delimited(3, delimited(1, "Line"))].concat();
    let shop = [
        delimited(1, "shop.proto"),
        delimited(2, "shop"),
        delimited(3, "money.proto"),
        delimited(4, order),
    ];
    [
        delimited(1, shop.concat()),
        delimited(1, delimited(1, "money.proto")),
    ]
}

fn native(file_set: &[u8], root: &str) -> Schema {
    let data = json!({
        "fileDescriptorSet": BASE64_STANDARD.encode(file_set),
        "rootMessageTypeName": root,
        "rootFileDescriptorName": "shop.proto",
    });
    schema(SchemaType::ProtobufNative, data.to_string())
}

#[test]
fn what_stock_clients_send_is_valid() {
    let color = json!({"type": "enum", "name": "Color", "symbols": ["red", "grün"]});
    for valid in [
        json!({"type": "string"}),
        // Python's defaults need not fit.
        record(
            "R",
            json!([{"name": "a", "type": "int", "default": null}, {"name": "b", "type": ["null", "int"], "default": 5}]),
        ),
        json!({"type": "record", "name": "In$1", "namespace": "a-b.Outer$", "fields": [{"name": "this$0", "type": ["null", "In$1"]}]}),
        holding(json!({"type": "bytes", "logicalType": "decimal", "precision": -1})),
        record(
            "R",
            json!([{"name": "a", "type": color}, {"name": "b", "type": color}]),
        ),
        record(
            "R",
            json!([{"name": "a", "type": "Color"}, {"name": "b", "type": color}]),
        ),
        record(
            "R",
            json!([{"name": "a", "type": color}, {"name": "b", "type": record("x.In", json!([{"name": "c", "type": "Color"}]))}]),
        ),
    ] {
        avro(&valid);
    }
    for (kind, data) in [
        (
            SchemaType::Avro,
            "/* [ */ {\"type\": \"int\", // \"\n \"doc\": \"\\\"//\"}",
        ),
        (SchemaType::String, "null"),
        (SchemaType::Json, r#"{"type": "object", "id": "urn:a"}"#),
    ] {
        validate(&schema(kind, data)).unwrap();
    }
}

#[test]
fn an_invalid_schema_is_told_why() {
    let field = json!({"name": "a", "type": "int"});
    for (invalid, why) in [
        (json!(null), "a type must be"),
        (json!(["null", "int"]), "it is a union"),
        (holding(json!("Nowhere")), "\"Nowhere\" is not defined"),
        (holding(json!(["null", "null"])), "\"null\" twice"),
        (holding(json!([["int"]])), "directly inside"),
        (holding(record("R", json!([]))), "defined twice"),
        (record("R", json!([field, field])), "the field \"a\" twice"),
        (record("1st", json!([])), "not a name"),
        (record("int", json!([])), "primitive"),
        (
            record(&format!("{}.R", "n".repeat(600)), json!([])),
            "512 bytes",
        ),
        (json!({"type": "array"}), "no \"items\""),
        (
            json!({"type": "fixed", "name": "F", "size": -1}),
            "\"size\"",
        ),
        (
            json!({"type": "enum", "name": "E", "symbols": ["a", "a"]}),
            "\"a\" twice",
        ),
    ] {
        let said = refusal(&schema(SchemaType::Avro, invalid.to_string()));
        assert!(said.contains(why), "{invalid}: {said}");
    }
    assert!(refusal(&schema(SchemaType::Int32, "4")).contains("takes no data"));
    assert!(refusal(&schema(SchemaType::KeyValue, [0, 0, 0, 9, 1])).contains("lengths"));
    assert!(refusal(&schema(SchemaType::AutoConsume, "")).contains("consumer"));
}

#[test]
fn only_a_change_of_meaning_makes_another_schema() {
    let print = |text: &str| {
        validate(&schema(SchemaType::Avro, text))
            .unwrap()
            .fingerprint()
    };
    let plain =
        r#"{"type":"record","name":"a.R","fields":[{"name":"x","type":"long","default":1}]}"#;
    let respelt = r#"{ "fields": [{"default": 1, "type": {"type": "long"}, "name": "x", "doc": "?", "order": "ascending"}],
        "namespace": "a", "name": "R", "type": "record", "aliases": ["S"] }"#;
    assert_eq!(print(plain), print(respelt));
    for (from, to) in [
        ("a.R", "b.R"),
        ("\"x\"", "\"y\""),
        (":1", ":2"),
        ("\"long\"", "\"int\""),
        (
            "\"long\"",
            r#"{"type":"long","logicalType":"timestamp-millis"}"#,
        ),
    ] {
        assert_ne!(print(plain), print(&plain.replace(from, to)), "{to}");
    }
    let as_json = validate(&schema(SchemaType::Json, plain)).unwrap();
    assert_ne!(print(plain), as_json.fingerprint());
    // Histories store it.
    assert_eq!(
        print(plain),
        Fingerprint(0x4831109dc0192f2bb9e9324bf5691e71)
    );
    let numbers = super::json::Json::parse(b"[-1, 1.5, 15e-1, 1e21]").unwrap();
    assert_eq!(
        numbers.to_string(),
        "[-1,~3ff8000000000000,~3ff8000000000000,~444b1ae4d6e2ef50,]"
    );
}

#[test]
fn a_reader_is_judged_as_in_pulsar() {
    let symbols = |name, symbols| json!({"type": "enum", "name": name, "symbols": symbols});
    let fixed = |size| json!({"type": "fixed", "name": "F", "size": size});
    let inner = |name, kind| record(name, json!([{"name": "x", "type": kind}]));
    let array = |items| json!({"type": "array", "items": items});
    // Whether the first reads the second, and the second the first.
    for (one, other, verdicts) in [
        (json!("long"), json!("int"), [true, false]),
        (json!("double"), json!("float"), [true, false]),
        (json!("bytes"), json!("string"), [true, true]),
        (json!("string"), json!("int"), [false, false]),
        (json!(["null", "long"]), json!("int"), [true, false]),
        (json!(["int", "null"]), json!(["null", "int"]), [true, true]),
        (array("long"), array("int"), [true, false]),
        (
            array("int"),
            json!({"type": "map", "values": "int"}),
            [false, false],
        ),
        (fixed(4), fixed(5), [false, false]),
        (
            symbols("E", json!(["a"])),
            symbols("n.E", json!(["a", "b"])),
            [true, true],
        ),
        (
            symbols("E", json!(["a"])),
            symbols("G", json!(["a"])),
            [false, false],
        ),
        (inner("A", "long"), inner("B", "int"), [true, false]),
        (
            json!([inner("A", "string"), inner("B", "long")]),
            inner("C", "int"),
            [true, false],
        ),
    ] {
        let [one, other] = [one, other].map(holding);
        assert_eq!(
            [reads(&one, &other).is_ok(), reads(&other, &one).is_ok()],
            verdicts,
            "{one} {other}"
        );
    }
    let empty = record("R", json!([]));
    let added = |kind, default| {
        record(
            "R",
            json!([{"name": "a", "type": kind, "default": default}]),
        )
    };
    assert_eq!(
        reads(&added(json!(["null", "int"]), json!(5)), &empty),
        Ok(())
    );
    for kind in [array("int"), record("Inner", json!([]))] {
        assert_eq!(reads(&added(kind, json!(null)), &empty), Ok(()));
    }
    assert_eq!(reads(&empty, &holding(json!("int"))), Ok(()));
    for reader in [holding(json!("int")), added(json!("int"), json!(null))] {
        let why = r#"field "a" of "R": it is not written, and has no usable default"#;
        assert_eq!(reads(&reader, &empty), Err(why.into()));
    }
}

#[test]
fn a_change_behind_a_reference_is_found() {
    let list = |kind| {
        record(
            "Node",
            json!([{"name": "next", "type": ["null", "Node"]}, {"name": "v", "type": kind}]),
        )
    };
    assert_eq!(reads(&list("long"), &list("int")), Ok(()));
    // The only field in common is a reference in both.
    let behind = |name, kind| {
        record(
            "R",
            json!([{"name": name, "type": ["null", list(kind)], "default": null}, {"name": "head", "type": "Node"}]),
        )
    };
    let why = r#"field "v" of "Node": "long" cannot be read as "int""#;
    assert_eq!(
        reads(&behind("a", "int"), &behind("b", "long")),
        Err(why.into())
    );
}

/// `length` records in a ring, each with two references to the next.
fn ring(length: usize, last: &str) -> Value {
    let link = |index: usize| {
        let next = format!("T{}", (index + 1) % length);
        let kind = if index == length - 1 { last } else { "int" };
        let fields = json!([{"name": "l", "type": next}, {"name": "r", "type": next}, {"name": "v", "type": kind}]);
        json!({"name": format!("f{length}_{index}"), "type": ["null", record(&format!("T{index}"), fields)], "default": null})
    };
    let start = json!({"name": "start", "type": "T0"});
    record("R", (0..length).map(link).chain([start]).collect())
}

#[test]
fn no_shape_exhausts_the_stack_or_the_shard() {
    let nested = |depth| {
        format!(
            "{}\"int\"{}",
            r#"{"type":"array","items":"#.repeat(depth),
            "}".repeat(depth)
        )
    };
    let [ints, longs] = ["int", "long"].map(|kind| {
        validate(&schema(
            SchemaType::Avro,
            nested(DEPTH_MAX).replace("int", kind),
        ))
        .unwrap()
    });
    assert_eq!(check_readable(&longs, &ints), Ok(()));
    for depth in [DEPTH_MAX + 1, 20_000] {
        assert!(refusal(&schema(SchemaType::Avro, nested(depth))).contains("levels deep"));
    }
    assert!(
        refusal(&schema(SchemaType::Json, vec![b' '; SCHEMA_BYTES_MAX + 1]))
            .contains("the limit is 524288")
    );
    let deep = (0..500).fold(Vec::new(), |inner, _| delimited(3, inner));
    assert!(refusal(&native(&delimited(1, delimited(4, deep)), "A")).contains("nested too deeply"));

    // Followed naively, this is 2,000 deep and has 2^2000 paths.
    assert_eq!(reads(&ring(2000, "long"), &ring(2000, "int")), Ok(()));
    // Rings of coprime lengths pair every record with every other.
    assert!(
        reads(&ring(500, "int"), &ring(499, "int"))
            .unwrap_err()
            .contains("steps")
    );
}

#[test]
fn native_protobuf_goes_by_its_root_message() {
    let [shop, money] = shop_files();
    let files = [&shop[..], &money].concat();
    let order = validate(&native(&files, "shop.Order")).unwrap();
    let reordered = validate(&native(&[&money[..], &shop].concat(), "shop.Order")).unwrap();
    assert_eq!(order.fingerprint(), reordered.fingerprint());
    let line = validate(&native(&files, "shop.Order.Line")).unwrap();
    assert!(
        check_readable(&order, &line)
            .unwrap_err()
            .contains("root message")
    );
    assert!(refusal(&native(&files, "shop.Line")).contains("no message \"shop.Line\""));
    assert!(refusal(&native(&shop, "shop.Order")).contains("money.proto"));
}

#[test]
fn a_key_value_is_its_two_halves() {
    let text = r#"{"key":"","value":{"type":"array","items":"int"}}"#;
    let ints = key_value(["STRING", "AVRO"], text).unwrap();
    assert_eq!(
        ints.data,
        b"\0\0\0\0\0\0\0\x1e{\"type\":\"array\",\"items\":\"int\"}"
    );
    assert_eq!(ints.text().unwrap(), text);

    let parsed = |types, text: &str| validate(&key_value(types, text).unwrap()).unwrap();
    let (ints, longs) = (
        validate(&ints).unwrap(),
        parsed(["STRING", "AVRO"], &text.replace("int", "long")),
    );
    assert_eq!(check_readable(&longs, &ints), Ok(()));
    assert!(
        check_readable(&ints, &longs)
            .unwrap_err()
            .starts_with("the value: ")
    );
    // The same data, since only the properties have the types.
    let numbered = parsed(["INT32", "AVRO"], text);
    assert_eq!(
        check_readable(&numbered, &ints),
        Err("the key: STRING cannot be read as INT32".into())
    );

    // The C++ client gives an empty half the length -1.
    assert_eq!(
        schema(SchemaType::KeyValue, [0xff; 8]).text().unwrap(),
        r#"{"key":"","value":""}"#
    );
    let (mut properties, mut text) = (BTreeMap::new(), r#"{"key":"","value":""}"#.to_owned());
    for levels in 1..=5 {
        let shown = Schema::from_text("KEY_VALUE", &text, properties.clone())
            .and_then(|schema| validate(&schema).and_then(|_| schema.text()));
        assert_eq!(shown.ok().as_ref(), (levels <= 4).then_some(&text));
        text = format!(r#"{{"key":"","value":{text}}}"#);
        properties = BTreeMap::from([
            ("value.schema.type".into(), "KEY_VALUE".into()),
            (
                "value.schema.properties".into(),
                json!(properties).to_string(),
            ),
        ]);
    }
}

#[test]
fn avro_payloads_become_json() {
    let to_json = |json: &Value, payload: &[u8]| match avro(json) {
        Definition::Avro(avro) => avro.to_json(payload),
        other => panic!("{other:?}"),
    };
    let all = record(
        "R",
        json!([
            {"name": "z", "type": "long"},
            {"name": "s", "type": ["null", "string"]},
            {"name": "f", "type": "float"},
            {"name": "e", "type": {"type": "enum", "name": "E", "symbols": ["no", "yes"]}},
            {"name": "m", "type": {"type": "map", "values": {"type": "array", "items": "bytes"}}},
        ]),
    );
    let payload = b"\x81\x01\x02\x04a\"\xcd\xcc\xcc\x3d\x02\x02\x02k\x01\x04\x02\xff\0\0";
    assert_eq!(
        to_json(&all, payload).unwrap(),
        r#"{"z":-65,"s":"a\"","f":0.1,"e":"yes","m":{"k":["/w=="]}}"#
    );
    assert!((0..payload.len()).all(|length| to_json(&all, &payload[..length]).is_err()));
    assert!(
        to_json(&holding(json!("R")), b"")
            .unwrap_err()
            .contains("too deep")
    );
    let nulls = json!({"type": "array", "items": "null"});
    assert!(
        to_json(&nulls, b"\xfe\xff\xff\xff\xff\xff\x7f\0")
            .unwrap_err()
            .contains("too large")
    );
}
