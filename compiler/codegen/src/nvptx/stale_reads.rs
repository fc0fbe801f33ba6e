//! Works around a miscompilation by `ptxas`, seen in 12.8, 12.9 and 13.0.
//!
//! Within a basic block, it reuses an instruction's result for a later one with the same operands, even where a `wgmma`
//! has written one of those in between:
//!
//! ```text
//! wgmma {r0, ...}; wait; mul a, r0, s
//! wgmma {r0, ...}; wait; mul b, r0, s     // a and b come out equal
//! ```
//!
//! Which values share a register is decided only when LLVM writes the PTX, so this works on that text. It does value
//! numbering twice, once as `ptxas` does and once correctly, and ends the basic block wherever the two disagree.

use std::collections::HashMap;
use std::hash::Hash;

/// Ends a basic block: a loop of one iteration that the assembler cannot remove.
const BOUNDARY: &str =
    "{ .reg .pred zero; .reg .b64 time; apart: mov.u64 time, %clock64; setp.eq.u64 zero, time, 0; @zero bra apart; }";

pub fn separate_stale_reads(ptx: String) -> String {
    if !ptx.contains(MULTIPLY) {
        return ptx;
    }
    let (mut values, mut text) = (Values::of(&ptx), String::with_capacity(ptx.len()));
    for line in ptx.lines() {
        if values.take(line) {
            text.extend(["\t", BOUNDARY, "\n"]);
        }
        text.extend([line, "\n"]);
    }
    text
}

const MULTIPLY: &str = "wgmma.mma_async";

/// An instruction, as words.
struct Statement<'a> {
    name: &'a str,
    results: Vec<&'a str>,
    /// With its guard, if it has one.
    operands: Vec<&'a str>,
}

fn statements(line: &str) -> impl Iterator<Item = Statement<'_>> {
    line.split("//").take(1).flat_map(|code| code.split(';')).filter_map(|text| {
        let words = |text| str::split(text, |c| " \t,{}[]|".contains(c)).filter(|word| !word.is_empty());
        let text = text.trim_start_matches(['{', ' ', '\t']);
        let (guard, text) = if text.starts_with('@') { text.split_once(' ')? } else { ("", text) };
        // A directive, such as a source line, computes nothing.
        let (name, rest) = text.split_once([' ', '\t']).filter(|_| !text.starts_with('.'))?;
        let (results, operands) = match rest.trim_start().chars().next()? {
            '[' => ("", rest),
            '{' => rest.split_once('}')?,
            _ => rest.split_once(',').unwrap_or((rest, "")),
        };
        Some(Statement {
            name,
            results: words(results).collect(),
            operands: words(operands).chain(words(guard)).collect(),
        })
    })
}

/// A value's number as the assembler sees it, and its correct number.
type Numbers = [usize; 2];
/// An instruction's name, its operands' numbers, and which of its results is meant.
type Expression<'a> = (&'a str, Vec<usize>, usize);

#[derive(Default)]
struct Values<'a> {
    held: HashMap<&'a str, Numbers>,
    /// The registers that may hold another value after a label: those that several ordinary instructions write.
    changing: Vec<&'a str>,
    /// The registers that a `wgmma` writes. Within a block each has one number to the assembler, whatever it holds.
    accumulators: HashMap<&'a str, usize>,
    /// For each of the two numberings, what an instruction on those numbers gives.
    known: [HashMap<Expression<'a>, usize>; 2],
    /// The true value that was last computed under each of the assembler's numbers.
    computed: HashMap<usize, usize>,
    count: usize,
}

impl<'a> Values<'a> {
    fn of(ptx: &'a str) -> Values<'a> {
        let (mut values, mut writes) = (Values::default(), HashMap::<_, usize>::new());
        for Statement { name, results, .. } in ptx.lines().flat_map(statements) {
            for result in results {
                *writes.entry(result).or_default() += 1;
                if name.starts_with(MULTIPLY) {
                    number(&mut values.accumulators, result, &mut values.count);
                }
            }
        }
        writes.retain(|register, count| *count > 1 && !values.accumulators.contains_key(register));
        Values { changing: writes.into_keys().collect(), ..values }
    }

    /// Follows one line, and says whether its block must end before it.
    fn take(&mut self, line: &'a str) -> bool {
        if line.starts_with("$L__BB") {
            self.changing.iter().for_each(|register| _ = self.held.remove(register));
        } else if line.contains("bra ") && line.contains(": ") {
            // A loop within one line, such as an mbarrier wait.
            self.end_block();
        }
        statements(line).fold(false, |is_stale, statement| self.run(statement) | is_stale)
    }

    fn run(&mut self, Statement { name, results, operands }: Statement<'a>) -> bool {
        if name.starts_with(MULTIPLY) {
            results.iter().for_each(|result| _ = self.held.remove(result));
            return false;
        }
        let [seen, real] = self.evaluate(name, &operands, 0);
        let is_stale = self.computed.get(&seen).is_some_and(|&earlier| earlier != real);
        if is_stale {
            self.end_block();
        }
        let [seen, real] = self.evaluate(name, &operands, 0);
        self.computed.insert(seen, real);
        let numbers: Vec<_> = match (&results[..], &operands[..]) {
            ([_], [source]) if name.starts_with("mov.") => vec![self.numbers(source)],
            _ => (0..results.len()).map(|place| self.evaluate(name, &operands, place)).collect(),
        };
        self.held.extend(results.into_iter().zip(numbers));
        is_stale
    }

    fn end_block(&mut self) {
        self.accumulators.values_mut().for_each(|number| *number = next(&mut self.count));
    }

    /// The numbers of an instruction's result at `place`.
    fn evaluate(&mut self, name: &'a str, operands: &[&'a str], place: usize) -> Numbers {
        let operands: Vec<_> = operands.iter().map(|operand| self.numbers(operand)).collect();
        let key = |side: usize| (name, operands.iter().map(|numbers| numbers[side]).collect(), place);
        [0, 1].map(|side| number(&mut self.known[side], key(side), &mut self.count))
    }

    /// The numbers of a register or a constant.
    fn numbers(&mut self, word: &'a str) -> Numbers {
        let word = if word == "0f00000000" { "0" } else { word };
        let [seen, real] = *self.held.entry(word).or_insert_with(|| [next(&mut self.count); 2]);
        [self.accumulators.get(word).copied().unwrap_or(seen), real]
    }
}

fn next(count: &mut usize) -> usize {
    *count += 1;
    *count
}

fn number<K: Eq + Hash>(known: &mut HashMap<K, usize>, key: K, count: &mut usize) -> usize {
    *known.entry(key).or_insert_with(|| next(count))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_ends_only_where_an_instruction_repeats_on_a_rewritten_accumulator() {
        const DOT: &str = "wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%r0, %r1}, %rd1, %rd2, 1, 1, 1, 0, 0;";
        const FIRST: &str = "fma.rn.f32 \t%r8, %r0, %r7, 0f00000000;";
        const WAIT: &str =
            "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%r5], %r6; @!done bra again; }";
        const SAME: &str = "fma.rn.f32 \t%r9, %r0, %r7, 0f00000000;";
        for (rest, is_stale) in [
            (&[DOT, SAME][..], true),
            (&[DOT, "$L__BB0_2:", SAME], true),
            (&[DOT, ".loc\t1 0 0", SAME], true),
            (&["mov.b32 %r4, 0;", "mov.b32 %r3, %r7;", DOT, "fma.rn.f32 %r9, %r0, %r3, %r4;"], true),
            (&["mov.b32 %r3, %r1;", DOT, "mov.b32 %r4, %r1;"], true),
            (&["@%p1 st.global.b32 [%rd3], {%r1};", DOT, "@%p1 st.global.b32 [%rd3], {%r1};"], true),
            (&[SAME], false),
            (&["mov.b32 %r0, 0;", "mov.b32 %r1, 0;", DOT, "neg.f32 %r3, %r0;", "neg.f32 %r4, %r1;"], false),
            (&[WAIT, DOT, SAME], false),
            (&[DOT, "fma.rn.f32 %r9, %r0, %r7, %r8;"], false),
            (&[DOT, "fma.rn.f32 %r9, %r1, %r7, 0f00000000;"], false),
            (
                &[
                    "mov.b32 %r3, 0;",
                    "mov.b32 %r4, 0;",
                    "$L__BB0_2:",
                    "fma.rn.f32 %r3, %r1, %r7, %r3;",
                    DOT,
                    "fma.rn.f32 %r4, %r1, %r7, %r4;",
                ],
                false,
            ),
        ] {
            let mut lines = [&[DOT, FIRST], rest].concat();
            let (found, boundary) = (separate_stale_reads(lines.join("\n")), format!("\t{BOUNDARY}"));
            if is_stale {
                lines.insert(lines.len() - 1, &boundary);
            }
            assert_eq!(found, lines.join("\n") + "\n");
        }
    }
}
