//! The formats that write a call's arguments as text between tags.

use super::Call;
use super::cursor::{Cursor, DEEPEST, Miss, Read};
use super::typing::{array, literal, object, quoted, typed};
use crate::tools::Tools;
use tilewright_engine::Shape;

/// MiniMax-M3 puts this before every tag.
const M3: &str = "]<]minimax[>[";
const GEMMA_QUOTE: &str = "<|\"|>";

/// The tags of a format whose parameters do not nest.
struct Flat {
    function: &'static str,
    parameter: &'static str,
    after_name: &'static str,
    end: &'static str,
    /// Whether the template puts each value on lines of its own.
    pads: bool,
}

const MIMO: Flat =
    Flat { function: "<function=", parameter: "<parameter=", after_name: ">", end: "</function>", pads: false };

impl Flat {
    fn read(&self, text: &mut Cursor, tools: &Tools) -> Read<Call> {
        text.expect(self.function)?;
        let name = text.name(self.after_name)?;
        let (shape, mut fields) = (tools.shape(name).ok_or(Miss::Wrong)?, Vec::new());
        while !text.accept(self.end)? {
            text.expect(self.parameter)?;
            let key = text.name(self.after_name)?;
            fields.push((key, typed(self.value(text)?, &shape.field(key))));
        }
        Ok(Call::new(name, object(&fields)?))
    }

    /// Nothing is escaped, so a closing tag ends the value only if the right kind of tag follows it.
    fn value<'a>(&self, text: &mut Cursor<'a>) -> Read<&'a str> {
        const END: &str = "</parameter>";
        let start = text.0;
        text.until(END)?;
        while !(Cursor(text.0).accept(self.parameter)? || Cursor(text.0).accept(self.end)?) {
            text.until(END)?;
        }
        let value = &start[..start.len() - text.0.len() - END.len()];
        let inner = value.strip_prefix('\n').unwrap_or(value);
        Ok(if self.pads { inner.strip_suffix('\n').unwrap_or(inner) } else { value })
    }
}

pub fn mimo(text: &mut Cursor, tools: &Tools) -> Read<Call> {
    let call = MIMO.read(text, tools)?;
    text.expect("</tool_call>").map(|()| call)
}

pub fn qwen(text: &mut Cursor, tools: &Tools) -> Read<Call> {
    let call = Flat { pads: true, ..MIMO }.read(text, tools)?;
    text.expect("</tool_call>").map(|()| call)
}

pub fn minimax_m2(text: &mut Cursor, tools: &Tools) -> Read<Call> {
    let (function, parameter) = ("<invoke name=\"", "<parameter name=\"");
    Flat { function, parameter, after_name: "\">", end: "</invoke>", pads: false }.read(text, tools)
}

pub fn minimax_m3(text: &mut Cursor, tools: &Tools) -> Read<Call> {
    text.expect(M3)?;
    text.expect("<invoke name=\"")?;
    let name = text.name("\">")?;
    let shape = tools.shape(name).ok_or(Miss::Wrong)?;
    text.expect(M3)?;
    Ok(Call::new(name, object(&m3_children(text, "invoke", &|key| shape.field(key), 0)?)?))
}

/// Reads elements up to the closing tag of `parent`. The first tag's prefix has been taken.
fn m3_children<'a, 's>(
    text: &mut Cursor<'a>,
    parent: &str,
    shape_of: &dyn Fn(&str) -> Shape<'s>,
    depth: usize,
) -> Read<Vec<(&'a str, String)>> {
    let (end, mut children) = (format!("</{parent}>"), Vec::new());
    while !text.accept(&end)? {
        text.expect("<")?;
        let key = text.name(">")?;
        children.push((key, m3_value(text, key, &shape_of(key), depth)?));
        text.expect(M3)?;
    }
    Ok(children)
}

fn m3_value(text: &mut Cursor, key: &str, shape: &Shape, depth: usize) -> Read<String> {
    let inner = text.until(M3)?;
    let is_blank = inner.trim().is_empty();
    if text.accept(&format!("</{key}>"))? {
        let empty = [("array", "[]"), ("object", "{}"), ("null", "null")].into_iter().find(|it| shape.allows(it.0));
        let empty = empty.filter(|_| is_blank && !shape.allows("string"));
        return Ok(empty.map_or_else(|| typed(inner, shape), |(_, json)| json.into()));
    }
    if !is_blank || depth == DEEPEST {
        return Err(Miss::Wrong);
    }
    let is_list = Cursor(text.0).accept("<item>")? && (shape.allows("array") || !shape.allows("object"));
    let children = m3_children(text, key, &|key| if is_list { shape.item() } else { shape.field(key) }, depth + 1)?;
    match is_list {
        true if children.iter().all(|(key, _)| *key == "item") => Ok(array(children.into_iter().map(|it| it.1))),
        _ => object(&children),
    }
}

/// `call:f{key:value,...}`, with bare keys and a token for the quotes around strings.
pub fn gemma(text: &mut Cursor, _: &Tools) -> Read<Call> {
    text.expect("call:")?;
    let call = Call::new(text.word(&['{'])?, gemma_object(text, 0)?);
    text.expect("<tool_call|>").map(|()| call)
}

fn gemma_object(text: &mut Cursor, depth: usize) -> Read<String> {
    text.expect("{")?;
    object(&text.list("}", |text| {
        let key = if text.accept(GEMMA_QUOTE)? { text.until(GEMMA_QUOTE)? } else { text.word(&[':'])? };
        text.expect(":")?;
        Ok((key, gemma_value(text, depth + 1)?))
    })?)
}

fn gemma_value(text: &mut Cursor, depth: usize) -> Read<String> {
    if depth > DEEPEST {
        Err(Miss::Wrong)
    } else if text.accept(GEMMA_QUOTE)? {
        text.until(GEMMA_QUOTE).map(quoted)
    } else if text.accept("[")? {
        text.list("]", |text| gemma_value(text, depth + 1)).map(array)
    } else if Cursor(text.0).accept("{")? {
        gemma_object(text, depth)
    } else {
        Ok(literal(text.word(&[',', '}', ']'])?).ok_or(Miss::Wrong)?.0.into())
    }
}
