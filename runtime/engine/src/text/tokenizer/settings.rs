//! What the files beside `tokenizer.json` add to it, read as transformers reads them.

use crate::files::{bad_file, read_object};
use crate::{Error, ModelFiles};
use serde_json::{Map, Value};
use std::collections::BTreeMap;
use tokenizers::AddedToken;

pub(crate) const SETTINGS: &str = "tokenizer_config.json";
/// These two are older, and count only if the settings have no `added_tokens_decoder`.
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const ADDED_TOKENS: &str = "added_tokens.json";
pub const FILES: [&str; 3] = [SETTINGS, SPECIAL_TOKENS, ADDED_TOKENS];

const LISTED: &str = "added_tokens_decoder";
/// In the order in which transformers gives new ones their ids.
const USUAL_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

pub(crate) struct Settings {
    fields: Map<String, Value>,
    /// The added tokens, by their ids.
    listed: BTreeMap<u64, AddedToken>,
    /// The `eos_token` of each file.
    pub ends: Vec<String>,
}

/// A token is written as its text, or as an object with its flags.
fn token(value: &Value, is_special: bool) -> Option<AddedToken> {
    let flag = |name: &str, default| value[name].as_bool().unwrap_or(default);
    let special = is_special || flag("special", false);
    let token = AddedToken::from(value.get("content").unwrap_or(value).as_str()?, special);
    let token = token.lstrip(flag("lstrip", false)).rstrip(flag("rstrip", false));
    Some(token.single_word(flag("single_word", false)).normalized(flag("normalized", !special)))
}

impl Settings {
    pub fn read(files: &ModelFiles) -> Result<Settings, Error> {
        let read = |name| {
            let path = files.present(name);
            let mut fields = path.as_deref().map(read_object).transpose()?.unwrap_or_default();
            fields.retain(|_, value| !value.is_null());
            Ok::<_, Error>((path.unwrap_or_default(), fields))
        };
        let ((path, mut fields), (special_path, special)) = (read(SETTINGS)?, read(SPECIAL_TOKENS)?);
        let end = |path, fields: &Map<String, Value>| {
            let end = fields.get("eos_token").map(|value| token(value, true).map(|token| token.content));
            end.map(|end| end.ok_or_else(|| bad_file(path, "eos_token should be the text of a token"))).transpose()
        };
        let ends = [end(&path, &fields)?, end(&special_path, &special)?].into_iter().flatten().collect();

        if let Some(listed) = fields.get(LISTED) {
            let each = |(id, value): (&String, _)| Some((id.parse().ok()?, token(value, false)?));
            let listed = listed.as_object().and_then(|listed| listed.iter().map(each).collect());
            let listed = listed.ok_or_else(|| bad_file(&path, format!("{LISTED} should map ids to tokens")))?;
            return Ok(Settings { fields, listed, ends });
        }
        fields.extend(special);
        let mut settings = Settings { fields, listed: BTreeMap::new(), ends };
        let (special, (path, added)) = (settings.special_tokens(), read(ADDED_TOKENS)?);
        for (name, id) in added {
            let id = id.as_u64().ok_or_else(|| bad_file(&path, format!("{name} should have an id")))?;
            let is_special = special.iter().any(|token| token.content == name);
            settings.listed.insert(id, AddedToken::from(name, is_special));
        }
        Ok(settings)
    }

    fn named(&self) -> impl Iterator<Item = (&String, AddedToken)> {
        let usual = USUAL_NAMES.iter().filter_map(|name| self.fields.get_key_value(*name));
        let own =
            self.fields.iter().filter(|(name, _)| name.ends_with("_token") && !USUAL_NAMES.contains(&name.as_str()));
        let extra = self.fields.get("extra_special_tokens").and_then(Value::as_object).into_iter().flatten();
        usual.chain(own).chain(extra).filter_map(|(name, value)| Some((name, token(value, true)?)))
    }

    /// `bos_token` and the like, which a chat template gets as variables.
    pub fn named_tokens(&self) -> Map<String, Value> {
        self.named().map(|(name, token)| (name.clone(), token.content.into())).collect()
    }

    fn list(&self, name: &str) -> impl Iterator<Item = &Value> {
        self.fields.get(name).and_then(Value::as_array).into_iter().flatten()
    }

    /// The chat control tokens that the tokenizer's config lists, if any.
    pub fn chat_control_tokens(&self) -> Vec<&str> {
        self.list("chat_control_tokens").filter_map(Value::as_str).collect()
    }

    fn special_tokens(&self) -> Vec<AddedToken> {
        let unnamed = self.list("extra_special_tokens").chain(self.list("additional_special_tokens"));
        self.named().map(|(_, token)| token).chain(unnamed.filter_map(|value| token(value, true))).collect()
    }

    /// The tokens that `tokenizer.json` lacks or has with other flags. As in transformers, one that is new gets the
    /// next free id.
    pub fn missing_tokens(&self, tokenizer: &tokenizers::Tokenizer) -> Vec<AddedToken> {
        let is_added = |token: &AddedToken| tokenizer.get_added_vocabulary().get_vocab().contains_key(&token.content);
        let named = self.named_tokens();
        let listed = self.listed.values().filter(|token| self.fields.contains_key(LISTED) || !is_added(token));
        let mut tokens: Vec<_> = listed.cloned().collect();
        for token in tokens.iter_mut().filter(|token| !is_added(token)) {
            token.special |= named.values().any(|name| *name == token.content);
        }
        for token in self.special_tokens() {
            if !is_added(&token) && !tokens.iter().any(|listed| listed.content == token.content) {
                tokens.push(token);
            }
        }
        tokens
    }
}
