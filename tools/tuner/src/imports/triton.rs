//! Reads the tuning files of SGLang's and vLLM's Triton kernels.
//!
//! The name holds the shape: `E=8,N=512,device_name=...[,dtype=...][,block_shape=[128, 128]][_down].json` for a MoE
//! layer, and `N=...,K=...,...` for a GEMM. The body maps token counts to configs.

use super::{Import, VERSION};
use serde_json::{Map, Value};
use std::collections::BTreeMap;
use tilewright_ir::MAX_DIM;

/// Each key of a config that a schedule has a field for.
const FIELDS: [(&str, &str); 7] = [
    ("BLOCK_SIZE_M", "BM"),
    ("BLOCK_SIZE_N", "BN"),
    ("BLOCK_SIZE_K", "BK"),
    ("GROUP_SIZE_M", "band"),
    ("num_warps", "warps"),
    ("num_stages", "stages"),
    ("SPLIT_K", "split"),
];

/// The pairs of a tuning file's name, with their keys in lower case, and whether it is for the down projection.
pub fn fields(name: &str) -> Option<(BTreeMap<String, String>, bool)> {
    let stem = name.rsplit_once('.').filter(|(_, extension)| extension.eq_ignore_ascii_case("json"))?.0;
    let down = stem.strip_suffix("_down");
    let (mut pairs, mut key) = (BTreeMap::<_, String>::new(), String::new());
    for part in down.unwrap_or(stem).split(',') {
        // A part with no key is the rest of a list.
        let (new, value) = part.split_once('=').map_or((None, part), |(key, value)| (Some(key), value));
        key = new.map_or(key, |key| key.trim().to_ascii_lowercase());
        let text = pairs.entry(key.clone()).or_default();
        *text += &format!("{}{}", if new.is_some() { "" } else { "," }, value.trim());
    }
    (pairs.contains_key("n") && (pairs.contains_key("e") || pairs.contains_key("k"))).then_some((pairs, down.is_some()))
}

pub fn parse(name: &str, text: &str) -> Result<Import, String> {
    let expected = "the name should be as SGLang and vLLM give it, E=...,N=...,device_name=....json or N=...,K=...";
    let (pairs, is_down) = fields(name).ok_or(expected)?;
    let get = |key: &str| pairs.get(key).map(String::as_str);
    let (op, sizes) = match get("e") {
        Some(_) => ("moe", [("e", "experts"), ("n", "intermediate")]),
        None => ("gemm", [("n", "n"), ("k", "k")]),
    };
    let mut shape = BTreeMap::new();
    for (key, own) in sizes {
        let size = count(&pairs[key])
            .ok_or_else(|| format!("{}={} in its name is no size", key.to_uppercase(), pairs[key]))?;
        shape.insert(own.to_owned(), size.to_string());
    }
    let dtype = get("dtype").unwrap_or("bf16").to_ascii_lowercase();
    let format = match (dtype.as_str(), get("block_shape")) {
        ("fp8_w8a8", Some("[128,128]")) => Some("fp8_block"),
        ("bf16" | "bfloat16" | "bf16_fp32", _) => Some("bf16"),
        ("fp16" | "float16", _) => Some("f16"),
        _ => ["mxfp4", "mxfp8", "nvfp4"].into_iter().find(|format| dtype.starts_with(format)),
    };
    shape.extend(format.map(|format| ("format".into(), format.into())));
    shape.extend((op == "gemm" && dtype == "bf16_fp32").then(|| ("out".into(), "f32".into())));
    let blocks = get("block_shape").map(|shape| format!(" in blocks of {shape}")).unwrap_or_default();
    Ok(Import {
        version: VERSION,
        from: name.to_owned(),
        device: get("device_name").unwrap_or_default().replace('_', " "),
        op: op.to_owned(),
        only: is_down.then(|| "down".into()),
        foreign_format: format.is_none().then(|| format!("{dtype}{blocks}")),
        shape,
        set: BTreeMap::new(),
        configs: configs(text)?,
    })
}

fn count(text: &str) -> Option<u32> {
    text.trim().parse().ok().filter(|count| (1..=MAX_DIM).contains(count))
}

fn configs(text: &str) -> Result<Vec<(u32, String)>, String> {
    let body = serde_json::from_str::<Map<_, _>>(text.trim_start_matches('\u{feff}'));
    let mut configs = BTreeMap::new();
    for (key, config) in body.map_err(|error| format!("it is not a JSON object: {error}"))? {
        let (tokens, config) = match (count(&key), config) {
            (Some(tokens), Value::Object(config)) => (tokens, config),
            // SGLang or vLLM then uses its default config.
            (Some(tokens), Value::Null) => (tokens, Map::new()),
            (Some(_), other) => return Err(format!("the config for {key} tokens should be an object, not {other}")),
            // Skip metadata, such as vLLM's `triton_version`.
            (None, _) if key.trim().starts_with(char::is_alphabetic) => continue,
            (None, _) => return Err(format!("`{key}` is not a token count from 1 to {MAX_DIM}")),
        };
        let field = |(theirs, ours): (&str, &str)| {
            let (_, value) =
                config.iter().find(|(name, value)| name.trim().eq_ignore_ascii_case(theirs) && !value.is_null())?;
            let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok());
            match number.filter(|number| number.fract() == 0.0 && (0.0..=MAX_DIM.into()).contains(number)) {
                // On AMD, 0 stages asks for the compiler's choice.
                Some(0.0) => None,
                Some(number) => Some(Ok(format!("{ours}={number}"))),
                None => Some(Err(format!("`{theirs}` for {key} tokens should be a whole number, not {value}"))),
            }
        };
        configs.insert(tokens, FIELDS.into_iter().filter_map(field).collect::<Result<Vec<_>, _>>()?.join(","));
    }
    if configs.is_empty() { Err("it has no token count".into()) } else { Ok(configs.into_iter().collect()) }
}

#[cfg(test)]
mod tests {
    use super::parse;

    const BODY: &str = r#"{"triton_version": "3.6", "16": {"BLOCK_SIZE_M": 32, "USE_TMA": true}, "2": null,
        "1": {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64, "num_warps": 4, "num_stages": 0, "waves_per_eu": 2}}"#;

    #[test]
    fn names_give_the_shape_and_the_format() {
        for (name, said) in [
            ("E=8,N=512,device_name=A_B.json", "moe 8 bf16 512, A B, None, None"),
            (
                "E=8,N=512,device_name=A,dtype=fp8_w8a8,block_shape=[128, 128].json",
                "moe 8 fp8_block 512, A, None, None",
            ),
            (
                "E=8,N=5,device_name=,dtype=fp8_w8a8,block_shape=[128,128]_down.json",
                "moe 8 fp8_block 5, , Some(\"down\"), None",
            ),
            ("E=8,N=5,device_name=A_down.json", "moe 8 bf16 5, A, Some(\"down\"), None"),
            ("E=8,N=5,device_name=A,dtype=fp8_w8a8.json", "moe 8 5, A, None, Some(\"fp8_w8a8\")"),
            ("N=64,K=32,device_name=A,dtype=bf16_fp32.json", "gemm bf16 32 64 f32, A, None, None"),
        ] {
            let it = parse(name, BODY).unwrap();
            let sizes = it.shape.into_values().collect::<Vec<_>>().join(" ");
            assert_eq!(format!("{} {sizes}, {}, {:?}, {:?}", it.op, it.device, it.only, it.foreign_format), said);
            assert_eq!(it.configs, [(1, "BM=16,BN=64,warps=4".into()), (2, String::new()), (16, "BM=32".into())]);
        }
    }

    #[test]
    fn a_fault_is_named() {
        for (name, body, why) in [
            ("config.json", BODY, "the name should be"),
            ("E=x,N=5.json", BODY, "E=x in its name"),
            ("E=8,N=5.json", "[1]", "not a JSON object"),
            ("E=8,N=5.json", "{}", "no token count"),
            ("E=8,N=5.json", r#"{"-1": {}}"#, "`-1` is not a token count"),
            ("E=8,N=5.json", r#"{"1": {"num_warps": 1.5}}"#, "`num_warps` for 1 tokens"),
        ] {
            let error = parse(name, body).unwrap_err();
            assert!(error.contains(why), "{error}");
        }
    }
}
