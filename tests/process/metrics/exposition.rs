//! A strict reader of Prometheus's text format.

use std::collections::{BTreeMap, BTreeSet};

use crate::support::{Server, eventually};

type Labels = BTreeMap<String, String>;

pub struct Scrape {
    /// Each family's type.
    pub families: BTreeMap<String, String>,
    samples: BTreeMap<String, BTreeMap<Labels, f64>>,
}

impl Scrape {
    pub fn of(server: &Server) -> Self {
        let (status, body) = server.http("GET", "/metrics", "");
        assert_eq!(status, 200, "{body}");
        Self::parse(&body)
    }

    /// Waits until the series add up to `expected`.
    #[track_caller]
    pub fn once(server: &Server, name: &str, having: &[(&str, &str)], expected: f64) -> Self {
        eventually(|| match Self::of(server) {
            scrape if scrape.has(name) && scrape.sum(name, having) == expected => Ok(scrape),
            scrape => Err(format!("{name} is {:?}", scrape.samples.get(name))),
        })
    }

    /// Each family must begin once, with its samples after it, and no series may come twice.
    pub fn parse(text: &str) -> Self {
        assert!(text.ends_with('\n'));
        let (mut families, mut family) = (BTreeMap::new(), "");
        let mut samples = BTreeMap::<String, BTreeMap<Labels, f64>>::new();
        for line in text.lines().filter(|line| !line.starts_with("# HELP ")) {
            if let Some(declared) = line.strip_prefix("# TYPE ") {
                let (name, kind) = declared.split_once(' ').unwrap();
                assert_eq!(families.insert(name.into(), kind.into()), None, "{line}");
                family = name;
                continue;
            }
            let (name, rest) = line.split_once('{').unwrap();
            let suffix = name.strip_prefix(family);
            assert!(
                matches!(suffix, Some("" | "_bucket" | "_sum" | "_count")),
                "{line}"
            );
            let (labels, value) = rest.rsplit_once("} ").unwrap();
            let series = samples.entry(name.into()).or_default();
            assert_eq!(
                series.insert(labels_in(labels), value.parse().unwrap()),
                None,
                "{line}"
            );
        }
        Self { families, samples }
    }

    pub fn has(&self, name: &str) -> bool {
        self.samples.contains_key(name)
    }

    /// Of the series that have these labels.
    #[track_caller]
    pub fn sum(&self, name: &str, having: &[(&str, &str)]) -> f64 {
        let fits = |labels: &Labels| {
            (having.iter()).all(|(name, value)| labels.get(*name).is_some_and(|it| it == value))
        };
        let series = self.samples.get(name).into_iter().flatten();
        let values = series.filter(|(labels, _)| fits(labels)).map(|it| *it.1);
        let sum = values.reduce(|sum, value| sum + value);
        sum.unwrap_or_else(|| panic!("there is no {name} with {having:?}"))
    }

    /// In any series.
    pub fn values_of(&self, label: &str) -> BTreeSet<&str> {
        let series = self.samples.values().flat_map(BTreeMap::keys);
        series.filter_map(|it| Some(&**it.get(label)?)).collect()
    }
}

/// The format's escapes are among JSON's.
fn labels_in(mut text: &str) -> Labels {
    let mut labels = Labels::new();
    while let Some((name, rest)) = text.split_once('=') {
        let mut values = serde_json::Deserializer::from_str(rest).into_iter::<String>();
        let value = values.next().unwrap().unwrap();
        assert_eq!(labels.insert(name.into(), value), None);
        text = rest[values.byte_offset()..].trim_start_matches(',');
    }
    assert_eq!(text, "");
    labels
}
