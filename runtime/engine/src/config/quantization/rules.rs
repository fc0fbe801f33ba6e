//! Which modules have which format. The first rule that matches a module's name gives its format.

use super::node::Node;
use crate::format::{FP8_BLOCK, MX_BLOCK};
use crate::{Error, Format};
use fancy_regex::Regex;
use std::collections::HashMap;

/// How a checkpoint's `qweight` and `qzeros` hold their nibbles.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Packing {
    Awq,
    /// A zero point is this much more than what is stored.
    Gptq {
        zero_offset: u8,
    },
}

#[derive(Clone, Debug)]
struct Pattern(Regex, usize);

impl PartialEq for Pattern {
    fn eq(&self, other: &Pattern) -> bool {
        (self.0.as_str(), self.1) == (other.0.as_str(), other.1)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rules {
    formats: Vec<Format>,
    /// Maps exact names to indices in `formats`. It is a hash map because a config may name tens of thousands of
    /// modules.
    names: HashMap<String, usize>,
    patterns: Vec<Pattern>,
    /// The format of the modules that no rule matches, and whether that default applies to the output head.
    pub usual: Option<Format>,
    pub reaches_head: bool,
    /// Whether some rule may tell one expert of a layer from another.
    pub numbers_experts: bool,
    /// The scale block sizes that the config states for FP8 weights.
    pub blocks: Vec<[usize; 2]>,
    /// Whether the config asks for a dynamic quantisation of activations that no kernel implements.
    pub has_wider_inputs: bool,
    pub packing: Option<Packing>,
}

impl Rules {
    /// Adds a rule. `pattern` is either `re:` and a Python regular expression, or whole dot-separated parts of a
    /// module's name, with shell wildcards.
    pub fn add(&mut self, pattern: &str, source: &Node, format: Format) -> Result<(), Error> {
        let place = self.formats.len();
        self.formats.push(format);
        let after_experts = pattern.split_once("experts").map_or("", |(_, rest)| rest);
        self.numbers_experts |= after_experts.contains(|c: char| c.is_ascii_digit());
        let expression = match pattern.strip_prefix("re:") {
            Some(expression) => format!("^(?:{expression})"),
            None if pattern.contains(['*', '?', '[']) => format!(r"(^|\.){}($|\.)", translate_wildcards(pattern)),
            None => {
                self.names.entry(pattern.into()).or_insert(place);
                return Ok(());
            }
        };
        let regex = Regex::new(&expression).map_err(|_| source.expected("a pattern of modules"))?;
        self.patterns.push(Pattern(regex, place));
        Ok(())
    }

    /// The format of FP8 weights with this scale block, whose activations are quantised too.
    pub fn fp8(&mut self, block: [usize; 2], has_e8m0_scales: bool) -> Format {
        if !self.blocks.contains(&block) {
            self.blocks.push(block);
        }
        match block {
            [FP8_BLOCK, FP8_BLOCK] => Format::Fp8Block,
            [1, MX_BLOCK] if has_e8m0_scales => Format::Mxfp8,
            _ => Format::Widened,
        }
    }

    fn first(&self, module: &str) -> Option<usize> {
        let dots: Vec<_> = module.match_indices('.').map(|(at, _)| at).collect();
        let starts = [0].into_iter().chain(dots.iter().map(|dot| dot + 1));
        let runs = starts
            .flat_map(|start| dots.iter().copied().chain([module.len()]).filter_map(move |end| module.get(start..end)));
        let matched = self.patterns.iter().find(|it| it.0.is_match(module).unwrap_or(false)).map(|it| &it.1);
        runs.filter_map(|run| self.names.get(run)).chain(matched).min().copied()
    }

    /// The format of a module that has all these names.
    pub fn format(&self, names: impl Iterator<Item = String>, is_head: bool) -> Format {
        let place = if self.formats.is_empty() { None } else { names.filter_map(|name| self.first(&name)).min() };
        let usual = self.usual.filter(|_| self.reaches_head || !is_head);
        place.map(|place| self.formats[place]).or(usual).unwrap_or(Format::Plain)
    }
}

/// Translates `*`, `?`, `[0-9]` and `[!0-9]` to a regular expression.
fn translate_wildcards(pattern: &str) -> String {
    let replacements = [(r"\*", ".*"), (r"\?", "."), (r"\[!", "[^"), (r"\[", "["), (r"\]", "]"), (r"\-", "-")];
    replacements.iter().fold(regex::escape(pattern), |text, (from, to)| text.replace(from, to))
}
