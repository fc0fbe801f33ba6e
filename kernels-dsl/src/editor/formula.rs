//! Rewrites a text that was made for made-up sizes, so that it holds for all of them.
//!
//! The same text from other sizes shows which of its numbers follow which sizes. A number is kept if it never changes, becomes
//! a formula if one gives it every time, and is otherwise `?`.

/// A formula's factor is a fraction with one part up to this. Any finer one could pass for a difference such as `K - 1`.
const SIMPLE: u128 = 16;

/// A text, and the sizes that gave it.
pub struct Witness<'a> {
    pub sizes: &'a [u32],
    pub text: &'a str,
}

/// The text of the first witness, with the `names` of the sizes.
pub fn general(names: &[&String], witnesses: &[Witness]) -> String {
    let (words, _) = numbers(witnesses[0].text);
    let alike = witnesses.iter().map(|it| (it.sizes, numbers(it.text))).filter(|(_, (own, _))| *own == words);
    let alike: Vec<_> = alike.map(|(sizes, (_, numbers))| (sizes, numbers)).collect();
    let number = |place: usize| {
        let first = alike[0].1[place];
        if alike.iter().all(|(_, numbers)| numbers[place] == first) {
            return first.to_owned();
        }
        let values = alike.iter().map(|(sizes, numbers)| Some((*sizes, numbers[place].parse().ok()?)));
        values.collect::<Option<Vec<_>>>().and_then(|values| formula(names, &values)).unwrap_or_else(|| "?".to_owned())
    };
    (1..words.len()).fold(words[0].to_owned(), |text, place| text + &number(place - 1) + words[place])
}

/// What stands around a text's numbers, and those. A `bool` counts as one.
fn numbers(text: &str) -> (Vec<&str>, Vec<&str>) {
    let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || b"_.-".contains(byte);
    let (mut words, mut numbers, mut start, mut end) = (Vec::new(), Vec::new(), 0, 0);
    for chunk in text.as_bytes().chunk_by(|a, b| is_word(a) == is_word(b)) {
        let word = &text[end..end + chunk.len()];
        if word.parse::<f64>().is_ok() || word.parse::<bool>().is_ok() {
            words.push(&text[start..end]);
            numbers.push(word);
            start = end + word.len();
        }
        end += word.len();
    }
    words.push(&text[start..]);
    (words, numbers)
}

/// A product and quotient of sizes and a simple fraction that, rounded down, gives all the `values`.
fn formula(names: &[&String], values: &[(&[u32], u128)]) -> Option<String> {
    let (base, value) = values[0];
    // The sizes above the line and below it, judged by the values for which only that size differs.
    let mut sides = [Vec::new(), Vec::new()];
    for size in 0..names.len() {
        let is_probe = |sizes: &[u32]| (0..names.len()).all(|other| (sizes[other] != base[other]) == (other == size));
        if let Some(&(sizes, moved)) = values.iter().find(|&&(sizes, moved)| is_probe(sizes) && moved != value) {
            sides[usize::from(moved.cmp(&value) != sizes[size].cmp(&base[size]))].push(size);
        }
    }
    let product = |side: usize, sizes: &[u32], factor: u128| {
        sides[side].iter().try_fold(factor, |product, &size| product.checked_mul(sizes[size].into()))
    };
    // Rounding hides the fraction in some of the values, so each is asked for it.
    let fractions =
        values.iter().filter_map(|&(sizes, value)| Some(reduced(product(1, sizes, value)?, product(0, sizes, 1)?)));
    let (above, below) = fractions.filter(|&(above, below)| above.min(below) <= SIMPLE).find(|&(above, below)| {
        let computed = |sizes| product(0, sizes, above)?.checked_div(product(1, sizes, below)?);
        values.iter().all(|&(sizes, value)| computed(sizes) == Some(value))
    })?;
    let named = |side: usize| sides[side].iter().map(|&size| names[size].clone());
    let factor = (above > 1 || sides[0].is_empty()).then(|| above.to_string());
    let dividend = Vec::from_iter(factor.into_iter().chain(named(0))).join(" * ");
    let divisor = (below > 1).then(|| below.to_string());
    Some(Vec::from_iter([dividend].into_iter().chain(named(1)).chain(divisor)).join(" / "))
}

fn reduced(above: u128, below: u128) -> (u128, u128) {
    let (mut common, mut rest) = (below, above);
    while rest != 0 {
        (common, rest) = (rest, common % rest);
    }
    (above / common, below / common)
}
