//! Which modules have which format. The first rule that matches a module's name gives its format.

use super::node::Node;
use crate::format::{FP8_BLOCK, MX_BLOCK};
use crate::{Error, Format};
use fancy_regex::Regex;
use std::collections::HashMap;

const HEAD: &str = "lm_head";

#[derive(Default)]
pub struct Rules {
    formats: Vec<Format>,
    /// Each with its place in `formats`. A config may name tens of thousands of modules, so names are looked up.
    names: HashMap<String, usize>,
    patterns: Vec<(Regex, usize)>,
    /// Of the modules that no rule matches, and whether the head is among them.
    pub usual: Option<Format>,
    pub reaches_head: bool,
    /// Whether some rule may tell one expert of a layer from another.
    pub numbers_experts: bool,
    /// The blocks of FP8 weights that are said to share a scale.
    pub blocks: Vec<[usize; 2]>,
    /// Whether some inputs are to be quantised as they come, in a way that no kernel has.
    pub has_wider_inputs: bool,
}

impl Rules {
    /// `pattern` is a regular expression, as in Python, after `re:`, or else whole parts of a name, with a shell's wildcards.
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
        self.patterns.push((regex, place));
        Ok(())
    }

    /// The format of FP8 weights in these blocks, whose inputs are quantised too.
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
        let matched =
            self.patterns.iter().find(|(regex, _)| regex.is_match(module).unwrap_or(false)).map(|(_, place)| place);
        runs.filter_map(|run| self.names.get(run)).chain(matched).min().copied()
    }

    /// The format in which one op takes all these modules. `aliases` are other names for all of them together.
    pub fn common(&self, modules: &[String], aliases: &[String]) -> Format {
        let of_all = aliases.iter().filter_map(|alias| self.first(alias)).min();
        let format = |module: &String| {
            let place = self.first(module).into_iter().chain(of_all).min();
            place.map(|place| self.formats[place]).or(self.usual).unwrap_or(Format::Plain)
        };
        let join = |a: Format, b: Format| match a.stored() {
            _ if a == b => a,
            stored if stored == b.stored() => stored,
            _ => Format::Widened,
        };
        modules.iter().map(format).reduce(join).unwrap_or(Format::Plain)
    }

    pub fn head(&self) -> Format {
        let usual = self.usual.filter(|_| self.reaches_head);
        self.first(HEAD).map(|place| self.formats[place]).or(usual).unwrap_or(Format::Plain)
    }
}

/// From `*`, `?`, `[0-9]` and `[!0-9]` to a regular expression.
fn translate_wildcards(pattern: &str) -> String {
    let replacements = [(r"\*", ".*"), (r"\?", "."), (r"\[!", "[^"), (r"\[", "["), (r"\]", "]"), (r"\-", "-")];
    replacements.iter().fold(regex::escape(pattern), |text, (from, to)| text.replace(from, to))
}
