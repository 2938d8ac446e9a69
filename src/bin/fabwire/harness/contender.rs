//! The things that are measured against each other.

use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use super::report::units;

/// What carries a contender's messages.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Contender {
    Fabwire(Variant),
    Plugin(PluginChoice),
    /// Plain `fi_send` and `fi_recv`.
    Bare,
}

/// One way to set up fabwire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Variant {
    pub api: Api,
    pub eager_max_size: usize,
    /// `None` leaves it to the environment.
    pub rails: Option<usize>,
    pub idle_channels: usize,
}

/// The way into fabwire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Api {
    /// The Rust API
    Rust,
    /// The NCCL net plugin ABI
    Nccl,
}

/// A plugin's library, and the variables that only its processes get.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PluginChoice {
    pub path: PathBuf,
    pub variables: Vec<(String, String)>,
}

impl FromStr for PluginChoice {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let mut parts = text.split(',');
        let path = PathBuf::from(parts.next().unwrap_or_default());
        ensure!(path.file_name().is_some(), "give the path of a library");
        let mut variables: Vec<(String, String)> = Vec::new();
        for part in parts {
            match part.split_once('=').filter(|(name, _)| !name.is_empty()) {
                Some((name, value)) => variables.push((name.to_owned(), value.to_owned())),
                // Values such as lists of devices hold commas of their own.
                None => {
                    let refusal = || format!("{part:?} is not NAME=VALUE");
                    let (_, value) = variables.last_mut().with_context(refusal)?;
                    *value = format!("{value},{part}");
                }
            }
        }
        Ok(Self { path, variables })
    }
}

impl Variant {
    /// fabwire through the Rust API, with nothing changed but the limit.
    pub fn plain(eager_max_size: usize) -> Self {
        Self {
            api: Api::Rust,
            eager_max_size,
            rails: None,
            idle_channels: 0,
        }
    }

    pub fn with_limit(self, eager_max_size: usize) -> Self {
        Self {
            eager_max_size,
            ..self
        }
    }
}

impl Contender {
    pub fn variant(&self) -> Option<Variant> {
        match self {
            Self::Fabwire(variant) => Some(*variant),
            _ => None,
        }
    }
}

/// A short name for each contender that mentions only what tells it from the others.
pub fn names(contenders: &[Contender]) -> Vec<String> {
    let variants: Vec<Variant> = contenders.iter().filter_map(Contender::variant).collect();
    let mut plugins = 0;
    let name = |contender: &Contender| match contender {
        Contender::Fabwire(variant) => variant_name(*variant, &variants),
        Contender::Plugin(_) => {
            plugins += 1;
            format!("plugin {plugins}")
        }
        Contender::Bare => "bare".to_owned(),
    };
    contenders.iter().map(name).collect()
}

fn variant_name(variant: Variant, all: &[Variant]) -> String {
    let name = match variant.eager_max_size {
        0 => "off".to_owned(),
        limit => format!("on {}", units::size(limit)),
    };
    let apis_differ = all.iter().any(|other| other.api != variant.api);
    let rails_differ = all.iter().any(|other| other.rails != variant.rails);
    let marks = [
        apis_differ.then(|| format!("{:?}", variant.api).to_lowercase()),
        (variant.rails.filter(|_| rails_differ)).map(|rails| format!("x{rails}")),
        (variant.idle_channels > 0).then(|| format!("+{}", variant.idle_channels)),
    ];
    match marks.into_iter().flatten().collect::<Vec<_>>().join(" ") {
        marks if marks.is_empty() => name,
        marks => format!("{name} ({marks})"),
    }
}

/// Whether it tells something to measure `subject` against `reference`: anything against bare,
/// fabwire against a plugin, and variants that differ in one respect.
pub fn is_compared(subject: &Contender, reference: &Contender) -> bool {
    use Contender::{Bare, Fabwire, Plugin};
    match (subject, reference) {
        (Fabwire(_) | Plugin(_), Bare) | (Fabwire(_), Plugin(_)) => true,
        (Fabwire(subject), Fabwire(reference)) => {
            let changes = [
                subject.eager_max_size != reference.eager_max_size,
                subject.api != reference.api,
                subject.rails != reference.rails,
                subject.idle_channels != reference.idle_channels,
            ];
            match changes {
                [true, false, false, false] => reference.eager_max_size == 0,
                [false, true, false, false] => reference.api == Api::Rust,
                [false, false, true, false] => reference.rails < subject.rails,
                [false, false, false, true] => reference.idle_channels == 0,
                _ => false,
            }
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plugin_takes_variables_whose_values_may_hold_commas() {
        let choice: PluginChoice = "./net.so,A=1,SKIP=lo,docker0,B=".parse().unwrap();
        assert_eq!(choice.path, PathBuf::from("./net.so"));
        let variables = [("A", "1"), ("SKIP", "lo,docker0"), ("B", "")];
        let owned = variables.map(|(name, value)| (name.to_owned(), value.to_owned()));
        assert_eq!(choice.variables, owned);
        let error = "net.so,other.so".parse::<PluginChoice>().unwrap_err();
        assert_eq!(error.to_string(), "\"other.so\" is not NAME=VALUE");
    }

    #[test]
    fn variants_are_compared_when_they_differ_in_one_respect() {
        let variant = |limit, idle_channels| {
            Contender::Fabwire(Variant {
                idle_channels,
                ..Variant::plain(limit)
            })
        };
        let all = [variant(64, 0), variant(0, 0), variant(64, 9), variant(0, 9)];
        let names = names(&all);
        let pairs = (0..4).flat_map(|subject| (0..4).map(move |reference| (subject, reference)));
        let compared: Vec<String> = pairs
            .filter(|&(subject, reference)| is_compared(&all[subject], &all[reference]))
            .map(|(subject, reference)| format!("{} / {}", names[subject], names[reference]))
            .collect();
        let expected = [
            "on 64 B / off",
            "on 64 B (+9) / on 64 B",
            "on 64 B (+9) / off (+9)",
            "off (+9) / off",
        ];
        assert_eq!(compared, expected);
    }
}
