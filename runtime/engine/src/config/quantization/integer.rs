//! The configs of AWQ and GPTQ. Both have groups of 4-bit weights, and store a zero point for each.

use super::node::Node;
use super::rules::{Packing, Rules};
use crate::{Error, Format};
use serde_json::json;

fn format(root: &Node) -> Result<Format, Error> {
    root.at("bits").only(&[json!(4)])?;
    let group = match root.at("group_size") {
        size if size.is(&json!(-1)) => 0,
        size if size.is_set() => size.size()?,
        _ => 128,
    };
    Ok(Format::Int4 { group, has_zeros: true })
}

/// Refuses the layouts that were repacked for one kernel.
fn layout(root: &Node, names: &[&str], supported: &[&str]) -> Result<String, Error> {
    let given: Vec<_> = names.iter().map(|name| root.at(name)).filter(Node::is_set).collect();
    match given.iter().find(|node| !supported.contains(&node.text().as_str())) {
        Some(other) => Err(other.unsupported()),
        None => Ok(given.first().map(Node::text).unwrap_or_default()),
    }
}

pub fn awq(root: &Node, rules: &mut Rules) -> Result<Format, Error> {
    layout(root, &["version", "checkpoint_format", "format"], &["gemm"])?;
    root.at("zero_point").only(&[json!(true)])?;
    rules.packing = Some(Packing::Awq);
    format(root)
}

pub fn gptq(root: &Node, rules: &mut Rules) -> Result<Format, Error> {
    let is_second = layout(root, &["checkpoint_format", "format"], &["gptq", "gptq_v2"])? == "gptq_v2";
    root.at("is_marlin_format").only(&[json!(false)])?;
    root.at("pack_dtype").only(&[json!("int32")])?;
    // With `desc_act` a group's columns are scattered, unless the groups were fixed beforehand.
    if !root.at("static_groups").is_true() && !root.at("group_size").is(&json!(-1)) {
        root.at("desc_act").only(&[json!(false)])?;
    }
    for (pattern, own) in root.at("dynamic").entries()? {
        match pattern.strip_prefix("-:") {
            Some(excluded) => rules.add(&format!("re:{excluded}"), &own, Format::Plain)?,
            // It overrides nothing.
            None if own.is(&json!({})) => {}
            None => return Err(own.unsupported()),
        }
    }
    rules.packing = Some(Packing::Gptq { zero_offset: u8::from(!is_second) });
    rules.reaches_head = root.at("lm_head").is_true();
    format(root)
}
