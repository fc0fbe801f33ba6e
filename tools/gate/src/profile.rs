//! Which checks run, and their limits.
//!
//! Each of these overrides those before it: the defaults, a file's top level, its section for the arch, its section for
//! the arch and the toolchain, and `--set`.

use crate::stored;
use regex::Regex;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use tilewright_engine::Schema;
use tilewright_ir::Elem;
use tilewright_jit::{Error, TableId};
use tilewright_passes::Target;
use toml::{Table, Value};

const VERSION: i64 = 1;
const LARGEST_FILE: usize = 4 << 20;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Profile {
    /// Only checks that match one of these run. If the list is empty, all run.
    pub(crate) checks: Vec<Pattern>,
    /// Each must match a check, and none that it matches may skip.
    pub(crate) require: Vec<Pattern>,
    /// Checks that are not to run, and why.
    pub(crate) waive: BTreeMap<Pattern, String>,
    pub(crate) seed: u64,
    pub(crate) guards: bool,
    pub(crate) small: bool,
    /// How many random programs run, if not the suite's own number.
    pub(crate) programs: Option<Whole<100_000>>,
    /// Declares that the GPU is simulated, for when that cannot be detected.
    pub(crate) simulator: bool,
    #[serde(deserialize_with = "sum_type")]
    pub(crate) accumulate: Elem,
    /// The seconds without progress after which a check has stalled.
    pub(crate) timeout: Whole<86_400>,
    /// The model whose baseline to compare with, if not the one that runs.
    pub(crate) against: Option<String>,
    pub(crate) own: BTreeMap<String, Own>,
    pub(crate) speed: Speed,
    pub(crate) fidelity: Fidelity,
    pub(crate) accuracy: Accuracy,
    pub(crate) prompt: Vec<Prompt>,
    pub(crate) floors: Floors,
    pub(crate) draft: Draft,
    #[serde(rename = "version")]
    _version: i64,
    on: BTreeMap<Section, Profile>,
    /// The folder that its paths are relative to.
    #[serde(skip)]
    pub(crate) folder: PathBuf,
    /// The hash of the file's text.
    #[serde(skip)]
    pub(crate) hash: Option<String>,
}

impl Default for Profile {
    fn default() -> Profile {
        let (checks, require, waive, own, speed, fidelity, accuracy, prompt, floors, draft, on, folder) =
            Default::default();
        Profile {
            hash: None,
            seed: 0,
            guards: true,
            small: false,
            programs: None,
            simulator: false,
            accumulate: Elem::F32,
            timeout: Whole(300),
            against: None,
            _version: VERSION,
            checks,
            require,
            waive,
            own,
            speed,
            fidelity,
            accuracy,
            prompt,
            floors,
            draft,
            on,
            folder,
        }
    }
}

/// A table of the profile, with a default for each field.
macro_rules! section {
    ($name:ident { $($(#[$doc:meta])* $field:ident: $type:ty = $default:expr,)* }) => {
        #[derive(Clone, Debug, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub(crate) struct $name { $($(#[$doc])* pub $field: $type,)* }

        impl Default for $name {
            fn default() -> $name {
                $name { $($field: $default,)* }
            }
        }
    };
}

section!(Speed {
    /// The smallest slowdown that fails, however low the baseline's noise was.
    margin: Number<1> = Number(0.1),
});

section!(Fidelity {
    /// By default it follows from the baseline's noise.
    divergence: Option<Number<100>> = None,
    agreement: Number<1> = Number(0.9),
});

section!(Accuracy {
    threshold: Number<1> = Number(0.1),
    /// If it is given, there must be that many questions.
    samples: Option<Whole<100_000>> = None,
    temperature: Number<100> = Number(0.0),
    top_p: Number<1> = Number(1.0),
    max_tokens: Whole<1_000_000> = Whole(512),
    streams: Whole<512> = Whole(64),
    /// A loss against the baseline fails if its p-value is below this.
    significance: Number<1> = Number(0.01),
});

section!(Floors {
    json: Number<1> = Number(1.0),
    contains: Number<1> = Number(1.0),
    schema: Number<1> = Number(1.0),
    tools: Number<1> = Number(1.0),
});

section!(Draft {
    accept_length: Number<1000> = Number(1.2),
    /// The minimum accept length, as a fraction of the baseline's.
    share: Number<1> = Number(0.9),
});

/// A check of the user's own.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Own {
    /// A library op or a `.tile` file.
    pub op: String,
    #[serde(default)]
    pub set: BTreeMap<String, Value>,
    pub input: Option<PathBuf>,
    /// What `run` once wrote for that input.
    pub output: Option<PathBuf>,
    pub tolerance: Option<Number<1>>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Prompt {
    pub text: String,
    #[serde(default)]
    pub json: bool,
    #[serde(default)]
    pub contains: Vec<String>,
    /// It is sent as the `response_format`.
    pub schema: Option<Checked>,
    #[serde(default)]
    pub tools: Vec<Tool>,
    /// The calls that the answer must make, in any order, and no others.
    pub calls: Option<Vec<Call>>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Tool {
    pub name: String,
    #[serde(default)]
    pub description: String,
    pub parameters: Checked,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Call {
    pub name: String,
    /// The call may have others too.
    #[serde(default)]
    pub arguments: serde_json::Map<String, serde_json::Value>,
}

/// A JSON schema that answers can be checked against.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "serde_json::Value")]
pub(crate) struct Checked(pub Schema);

impl TryFrom<serde_json::Value> for Checked {
    type Error = Error;

    fn try_from(json: serde_json::Value) -> Result<Checked, Error> {
        Schema::new(&json).map(Checked)
    }
}

/// From 0 to `MOST`.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "f64")]
pub(crate) struct Number<const MOST: u32>(pub f64);

impl<const MOST: u32> TryFrom<f64> for Number<MOST> {
    type Error = String;

    fn try_from(value: f64) -> Result<Self, String> {
        (0.0..=MOST.into())
            .contains(&value)
            .then_some(Number(value))
            .ok_or(format!("expected 0 to {MOST}, not {value}"))
    }
}

/// From 1 to `MOST`.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "i64")]
pub(crate) struct Whole<const MOST: u32>(pub u32);

impl<const MOST: u32> TryFrom<i64> for Whole<MOST> {
    type Error = String;

    fn try_from(value: i64) -> Result<Self, String> {
        let is_within = (1..=MOST.into()).contains(&value);
        is_within.then_some(Whole(value as u32)).ok_or(format!("expected 1 to {MOST}, not {value}"))
    }
}

/// A regular expression that is known to be well formed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Pattern(pub String);

impl TryFrom<String> for Pattern {
    type Error = regex::Error;

    fn try_from(text: String) -> Result<Pattern, regex::Error> {
        Regex::new(&text).map(|_| Pattern(text))
    }
}

impl Pattern {
    pub fn regex(&self) -> Regex {
        Regex::new(&self.0).expect("it compiled when it was read")
    }
}

/// `arch` or `arch/toolchain`, as the folders of tables are named.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
struct Section(String);

impl TryFrom<String> for Section {
    type Error = String;

    fn try_from(name: String) -> Result<Section, String> {
        let name = name.trim().to_ascii_lowercase();
        let (arch, toolchain) = name.split_once('/').map_or((&*name, None), |(arch, rest)| (arch, Some(rest)));
        let arch = if arch == "cpu" { std::env::consts::ARCH } else { arch };
        let form = Regex::new(r"^((cuda|rocm|hip)-[0-9]+\.|llvm-)[0-9]+$").expect("it is well formed");
        if arch != std::env::consts::ARCH && !Target::NAMES.contains(&arch) {
            Err(format!("`{arch}` is not one of the targets, {}", Target::NAMES.join(", ")))
        } else if let Some(toolchain) = toolchain.filter(|text| !form.is_match(text)) {
            Err(format!("`{toolchain}` is not a toolchain, such as rocm-7.2, cuda-13.0 or llvm-22"))
        } else {
            Ok(Section([Some(arch), toolchain].into_iter().flatten().collect::<Vec<_>>().join("/")))
        }
    }
}

fn sum_type<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Elem, D::Error> {
    let name = String::deserialize(deserializer)?;
    let found = [Elem::F32, Elem::F16, Elem::Bf16].into_iter().find(|elem| elem.name().eq_ignore_ascii_case(&name));
    found.ok_or_else(|| D::Error::custom(format!("expected f32, f16 or bf16, not `{name}`")))
}

impl Profile {
    /// Loads a profile. `settings` are overrides such as `accuracy.samples=100`.
    pub fn load(file: Option<&Path>, device: &TableId, settings: &[String]) -> Result<Profile, Error> {
        let text = file.map(|path| stored::text(path, LARGEST_FILE)).transpose()?.unwrap_or_default();
        let name = file.unwrap_or(Path::new(""));
        let mut table = for_device(&text, device).map_err(|why| Error::Input(format!("{}:{why}", name.display())))?;
        for pair in settings {
            table = with_setting(&table, pair).map_err(|why| Error::Input(format!("--set {pair}: {why}")))?;
        }
        let profile: Profile =
            table.try_into().map_err(|error| Error::Input(format!("{}: {error}", name.display())))?;
        for Prompt { text, json, contains, schema, tools, calls } in &profile.prompt {
            let is_offered = |call: &Call| tools.iter().any(|tool| tool.name == call.name);
            let why = match &contains[..] {
                [] if !json && schema.is_none() && calls.is_none() => {
                    "needs `json` or `contains`, or `schema` or `calls`"
                }
                _ if tools.is_empty() == calls.is_some() => "needs both `tools` and `calls`, or neither",
                _ if !calls.iter().flatten().all(is_offered) => "expects a call of a tool that it does not offer",
                _ if contains.iter().any(String::is_empty) => "expects an empty string, which every answer contains",
                _ => continue,
            };
            return Err(Error::Input(format!("{}: the prompt {text:.60?} {why}", name.display())));
        }
        Ok(Profile {
            hash: file.map(|_| stored::sha256(&text)),
            folder: name.parent().unwrap_or(name).into(),
            ..profile
        })
    }

    /// The files that it names, both as written and relative to the working folder.
    pub fn paths(&self) -> Vec<PathBuf> {
        let of = |own: &Own| [Some(own.op.clone().into()), own.input.clone(), own.output.clone()];
        self.own.values().flat_map(of).flatten().flat_map(|path| [self.folder.join(&path), path]).collect()
    }

    /// Whether the process runs in AMD's simulator, or the profile says that it runs in one.
    pub fn is_simulated(&self) -> bool {
        self.simulator || std::fs::read_to_string("/proc/self/maps").is_ok_and(|maps| maps.contains("/librocjitsu"))
    }
}

/// A file's top level, overridden by its sections for a device. An error message starts with its line number.
fn for_device(text: &str, device: &TableId) -> Result<Table, String> {
    let located = |error: toml::de::Error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        format!("{}: {}", before.matches('\n').count() + 1, error.message())
    };
    let mut table: Table = text.parse().map_err(located)?;
    if let Some(version) = table.get("version").filter(|version| version.as_integer() != Some(VERSION)) {
        return Err(format!("1: it is a profile of version {version}, and this Tilewright reads {VERSION}"));
    }
    // Validate the whole file, so that a mistake in another machine's section is reported on this one too.
    if toml::from_str::<Profile>(text).map_err(located)?.on.values().any(|section| !section.on.is_empty()) {
        return Err("1: a section of `on` cannot have an `on` of its own; write [on.\"ARCH/TOOLCHAIN\"]".into());
    }
    let Some(Value::Table(sections)) = table.remove("on") else { return Ok(table) };
    for wanted in [device.arch.clone(), format!("{}/{}", device.arch, device.toolchain)] {
        for (name, section) in &sections {
            if Section::try_from(name.clone()).is_ok_and(|it| it.0 == wanted) {
                let mut section = section.as_table().cloned().unwrap_or_default();
                // A section's `require` adds to the top level's.
                if let (Some(Value::Array(all)), Some(Value::Array(own))) =
                    (table.get("require"), section.get_mut("require"))
                {
                    own.extend(all.iter().cloned());
                }
                overlay(&mut table, section);
            }
        }
    }
    Ok(table)
}

/// The setting's value is TOML, or else plain text.
fn with_setting(profile: &Table, pair: &str) -> Result<Table, String> {
    let (key, text) = pair.split_once('=').ok_or("expected KEY=VALUE")?;
    // The names of one's own checks, and patterns, keep their case.
    let is_named = ["own.", "waive."].iter().any(|start| key.trim().starts_with(start));
    let (key, text) = (if is_named { key.trim().into() } else { key.trim().to_ascii_lowercase() }, text.trim());
    if key.split('.').count() > 4 || ["on", "version"].contains(&key.split('.').next().unwrap_or_default()) {
        return Err("only a profile can say that".into());
    }
    let nested = |value: Value| {
        let value = key.rsplit('.').fold(value, |value, name| Value::Table(Table::from_iter([(name.into(), value)])));
        let mut table = profile.clone();
        overlay(&mut table, value.as_table().cloned().unwrap_or_default());
        table.clone().try_into::<Profile>().map(|_| table).map_err(|error| error.message().to_owned())
    };
    let typed = text.parse::<Value>().or_else(|_| text.to_ascii_lowercase().parse()).ok().map(nested);
    match typed {
        Some(Err(why)) => nested(text.into()).map_err(|_| why),
        typed => typed.unwrap_or_else(|| nested(text.into())),
    }
}

/// Tables are merged, and all else is replaced.
fn overlay(under: &mut Table, over: Table) {
    for (key, value) in over {
        match (under.get_mut(&key), value) {
            (Some(Value::Table(old)), Value::Table(new)) => overlay(old, new),
            (_, value) => drop(under.insert(key, value)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/fixtures/profile-v1.toml");

    fn device(arch: &str, toolchain: &str) -> TableId {
        TableId { arch: arch.into(), toolchain: toolchain.into(), device: String::new() }
    }

    #[test]
    fn the_most_particular_section_wins_and_a_setting_beats_it() {
        let accuracy = |arch, toolchain, settings: &[String]| {
            let profile = Profile::load(Some(FIXTURE.as_ref()), &device(arch, toolchain), settings).unwrap();
            (profile.accuracy.threshold.0, profile.accuracy.samples.unwrap().0, profile.waive.len())
        };
        assert_eq!(accuracy("sm_90a", "cuda-13.0", &[]), (0.9, 500, 0));
        assert_eq!(accuracy("gfx950", "rocm-7.1", &[]), (0.88, 500, 0));
        assert_eq!(accuracy("gfx950", "rocm-7.2", &[]), (0.88, 1319, 1));
        assert_eq!(accuracy("gfx950", "rocm-7.2", &["Accuracy.Threshold = 1".into()]), (1.0, 1319, 1));
    }

    #[test]
    fn the_profile_for_minimax_has_its_floors() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/profiles/minimax-m3.1-flash.toml");
        let profile = Profile::load(Some(path.as_ref()), &device("gfx950", "rocm-7.2"), &[]).unwrap();
        assert_eq!((profile.accuracy.threshold.0, profile.draft.accept_length.0), (0.93, 3.8));
    }

    #[test]
    fn a_slip_is_named_with_its_line_in_any_section() {
        for (text, cause) in [
            ("seed = 1\n[on.gfx950.accuracy]\ntreshold = 0.9", "3: unknown field `treshold`"),
            ("\r\n[accuracy]\r\nthreshold = 90", "3: expected 0 to 1, not 90"),
            ("[on.gfx905]", "1: `gfx905` is not one of the targets"),
            ("[on.'gfx950/7.2']", "1: `7.2` is not a toolchain"),
            ("[on.'gfx950/rocm-7.2.4']", "1: `rocm-7.2.4` is not a toolchain"),
            ("\nrequire = ['(']", "2: regex parse error"),
            ("version = 2\nnew = true", "1: it is a profile of version 2"),
        ] {
            let why = for_device(text, &device("sm_80", "cuda-13.0")).unwrap_err();
            assert!(why.starts_with(cause), "{why}");
        }
    }

    #[test]
    fn settings_are_typed_by_their_keys() {
        let settings = ["guards=False", "accumulate=F16", "against=7"].map(String::from);
        let profile = Profile::load(None, &device("x86_64", "llvm-22"), &settings).unwrap();
        assert_eq!((profile.guards, profile.accumulate, profile.against.as_deref()), (false, Elem::F16, Some("7")));
        let setting = |pair| with_setting(&Table::new(), pair);
        assert!(setting("seed=x").is_err() && setting("colour=red").unwrap_err().contains("`colour`"));
    }
}
