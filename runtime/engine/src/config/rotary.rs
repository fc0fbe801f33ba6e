//! Rotary embeddings (RoPE): unscaled, proportional, or with linear, Llama 3 or YaRN scaling.

use super::fields::Fields;
use crate::Error;
use rayon::prelude::{IndexedParallelIterator, ParallelIterator, ParallelSliceMut};
use serde_json::Value;
use std::f64::consts::TAU;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rotary {
    /// How many of a head's channels rotate.
    pub channels: usize,
    /// How many pairs of them have a frequency. The others keep their values.
    moving: usize,
    theta: f64,
    /// The lowest frequencies are divided by `factor`. `ramp` says how far that applies to the others.
    factor: f64,
    ramp: Ramp,
    /// The multiplier of the cosines and the sines.
    gain: f64,
    reach: Reach,
}

/// The context length after RoPE scaling.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Reach {
    /// The config's `max_position_embeddings`.
    Stated,
    /// `factor` times `max_position_embeddings`.
    Stretched,
    /// `factor` times this length, or `max_position_embeddings` if that is larger.
    From(f64),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ramp {
    All,
    /// Scaling goes from none to full as the frequency falls from the first value to the second.
    Frequencies(f64, f64),
    /// Scaling goes from none to full as the channel pair's index rises from the first value to the second.
    Pairs(f64, f64),
}

pub const MOST_POSITIONS: u64 = 1 << 30;

/// The last two deal the frequencies out to the axes of an image. For text, all axes have the same position.
const COMMON_KEYS: [&str; 6] =
    ["rope_type", "type", "rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved"];
/// The fewest channels that the op `rope` rotates for a cache of any format.
const FEWEST_CHANNELS: usize = 32;
const ORIGINAL: &str = "original_max_position_embeddings";
/// `finetuned` matters only to dynamic YaRN.
const YARN_KEYS: &[&str] = &[
    "factor",
    "beta_fast",
    "beta_slow",
    "truncate",
    "attention_factor",
    "attn_factor",
    "mscale",
    "mscale_all_dim",
    "extrapolation_factor",
    "finetuned",
    ORIGINAL,
];

/// `attention_factor` is the gain itself. `attn_factor`, as SGLang reads it, multiplies the usual one.
fn yarn_gain(fields: &Fields, outer: &str, factor: f64) -> Result<f64, Error> {
    let key = |name: &str| format!("{outer}.{name}");
    let gain = |slope: f64| 1.0 + 0.1 * slope * factor.max(1.0).ln();
    let slopes = ["mscale", "mscale_all_dim"].map(key);
    let usual = if slopes.iter().all(|name| fields.get(name).is_some()) {
        gain(fields.positive(&slopes[0], None)?) / gain(fields.positive(&slopes[1], None)?)
    } else {
        // transformers ignores either of the two if it is given alone, which cannot be what the config's author meant.
        fields.only(&slopes[0], &[1.into()])?;
        fields.only(&slopes[1], &[0.into()])?;
        gain(1.0)
    };
    fields.positive(&key("attention_factor"), usual * fields.positive(&key("attn_factor"), 1.0)?)
}

impl Rotary {
    pub fn plain(channels: usize, theta: f64) -> Rotary {
        Rotary { channels, moving: channels / 2, theta, factor: 1.0, ramp: Ramp::All, gain: 1.0, reach: Reach::Stated }
    }

    /// For heads that do not rotate.
    pub fn still(head_dim: usize) -> Rotary {
        Rotary { moving: 0, ..Rotary::plain(head_dim.min(FEWEST_CHANNELS), 1.0) }
    }

    /// The factor by which DeepSeek multiplies attention's scores under YaRN. `outer` is the object that this was read from.
    pub fn score_gain(&self, fields: &Fields, outer: &str) -> Result<f64, Error> {
        let name = format!("{outer}.mscale_all_dim");
        let slope = if fields.get(&name).is_none_or(|it| it.as_f64() == Some(0.0)) {
            0.0
        } else {
            fields.positive(&name, None)?
        };
        Ok((1.0 + 0.1 * slope * self.factor.max(1.0).ln()).powi(2))
    }

    /// Reads the object `outer`, which may be absent. `theta` and `share` are the defaults.
    pub fn read(fields: &Fields, outer: &str, head_dim: usize, theta: f64, share: f64) -> Result<Rotary, Error> {
        let key = |name: &str| format!("{outer}.{name}");
        let theta = fields.positive(&key("rope_theta"), theta)?;
        let channels = (head_dim as f64 * fields.positive(&key("partial_rotary_factor"), share)?) as usize;
        let plain = Rotary::plain(channels, theta);
        let Some(value) = fields.get(outer) else { return Ok(plain) };
        let object = value.as_object().ok_or_else(|| fields.expected(outer, "an object"))?;
        let number = |name: &str, default: Option<f64>| fields.positive(&key(name), default);

        let kind = fields.spelling(&[&key("rope_type"), &key("type")]).to_owned();
        let (rotary, keys): (_, &[&str]) = match fields.get(&kind).map_or(Some("default"), Value::as_str) {
            Some("default") => (plain, &[]),
            Some("proportional") => {
                let factor = number("factor", Some(1.0))?;
                (Rotary { channels: head_dim, factor, ..plain }, &["factor"])
            }
            Some("linear") => {
                (Rotary { factor: number("factor", None)?, reach: Reach::Stretched, ..plain }, &["factor"])
            }
            Some("llama3") => {
                let slowest = TAU
                    / fields.positive(
                        if fields.get(ORIGINAL).is_some() { ORIGINAL.into() } else { key(ORIGINAL) }.as_str(),
                        None,
                    )?;
                let [high, low] = [number("high_freq_factor", None)?, number("low_freq_factor", None)?];
                let ramp = Ramp::Frequencies(slowest * high, slowest * low);
                let keys = &["factor", "high_freq_factor", "low_freq_factor", ORIGINAL];
                (Rotary { factor: number("factor", None)?, ramp, ..plain }, keys)
            }
            Some("yarn") => {
                let factor = number("factor", None)?;
                let original =
                    fields.positive(fields.spelling(&[ORIGINAL, &key(ORIGINAL), "max_position_embeddings"]), None)?;
                // The index of the channel pair that makes this many turns over the original context.
                let pair = |turns: f64| channels as f64 * (original / (turns * TAU)).ln() / (2.0 * theta.ln());
                let (mut low, mut high) =
                    (pair(number("beta_fast", Some(32.0))?), pair(number("beta_slow", Some(1.0))?));
                if fields.flag(&key("truncate"), true)? {
                    (low, high) = (low.floor(), high.ceil());
                }
                let ramp = Ramp::Pairs(low.max(0.0), high.min(channels as f64 - 1.0));
                fields.only(&key("extrapolation_factor"), &[1.into()])?;
                let gain = yarn_gain(fields, outer, factor)?;
                (Rotary { factor, ramp, gain, reach: Reach::From(original), ..plain }, YARN_KEYS)
            }
            _ => return Err(fields.unsupported(&kind)),
        };
        let mut others = object.keys().filter(|name| !COMMON_KEYS.iter().chain(keys).any(|known| known == name));
        others.try_for_each(|name| fields.only(&key(name), &[])).map(|()| rotary)
    }

    /// The context length of a model whose `max_position_embeddings` is `stated`.
    pub fn reach(&self, stated: usize) -> usize {
        let stretched = match self.reach {
            Reach::Stated => 0.0,
            Reach::Stretched => stated as f64 * self.factor,
            Reach::From(original) => original * self.factor,
        };
        stated.max(stretched.min(MOST_POSITIONS as f64) as usize)
    }

    fn frequency(&self, pair: usize) -> f64 {
        if pair >= self.moving {
            return 0.0;
        }
        let plain = self.theta.powf(-2.0 * pair as f64 / self.channels as f64);
        let between =
            |at: f64, from: f64, to: f64| if at == from { 0.0 } else { ((at - from) / (to - from)).clamp(0.0, 1.0) };
        let slowed = match self.ramp {
            Ramp::All => 1.0,
            Ramp::Frequencies(from, to) => between(-plain, -from, -to),
            Ramp::Pairs(from, to) => between(pair as f64, from, to),
        };
        plain * (1.0 - slowed + slowed / self.factor)
    }

    /// The cosines and then the sines of each position's angles, `[positions, 2, channels / 2]`.
    pub fn table(&self, positions: usize) -> Vec<f32> {
        let frequencies: Vec<f64> = (0..self.channels / 2).map(|pair| self.frequency(pair)).collect();
        let mut table = vec![0.0; positions * self.channels];
        table.par_chunks_mut(self.channels).enumerate().for_each(|(position, row)| {
            for (pair, frequency) in frequencies.iter().enumerate() {
                // In f64: far into a context, an f32 angle is off by thousandths of a radian.
                let (sine, cosine) = (position as f64 * frequency).sin_cos();
                (row[pair], row[frequencies.len() + pair]) = ((cosine * self.gain) as f32, (sine * self.gain) as f32);
            }
        });
        table
    }
}
