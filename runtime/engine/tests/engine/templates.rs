//! Where chat templates are found, and the language that they are written in.

use crate::assert_refused;
use crate::chats::{Chatter, user, with_template};
use serde_json::{Value, json};
use std::path::Path;
use tilewright_engine::{ChatTemplate, ModelFiles, Tokenizer};

/// Pairs of a template and the text that transformers 5 gives for it.
const RECORDED: &str = include_str!("templates.jsonl");

#[test]
fn a_template_gives_the_text_that_jinja2_gives() {
    let mut differences = Vec::new();
    for line in RECORDED.lines() {
        let [template, text]: [String; 2] = serde_json::from_str(line).unwrap();
        let chatter = Chatter::load(&with_template(format!("{{{{ messages[0].content }}}}\n{template}")));
        let rendered = chatter.and_then(|chatter| chatter.text(&[user(" <b> & {{ x }} ")]));
        let rendered = rendered.unwrap_or_else(|error| error.to_string());
        if rendered != format!(" <b> & {{{{ x }}}} \n{text}") {
            differences.push(format!("{template}\n  gives {rendered:?}\n  and not {text:?}"));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));

    let chatter = Chatter::new("{{ strftime_now('%B %d, %Y') + messages[0].content }}");
    let date = chatter.text(&[user("")]).unwrap();
    let days_ago = jiff::ZonedDateTime::now().date() - jiff::civil::Date::strptime("%B %d, %Y", &date).unwrap();
    assert!((0..=1).contains(&days_ago.get_days()), "{date}");
}

#[test]
fn a_template_is_found_where_transformers_saves_it() {
    let template = |name: &str| format!("{name}{{{{ messages[0].content }}}}");
    let saved = with_template(Value::Null);
    let found = || Chatter::load(&saved).unwrap().text(&[user("")]).unwrap();
    assert!(ChatTemplate::load(&saved.files, Tokenizer::find(&saved.files).unwrap().as_ref()).unwrap().is_none());
    saved.write("chat_template.json", json!({ "chat_template": template("a") }));
    assert_eq!(found(), "a");
    let named = json!([{ "name": "tool_use", "template": "" }, { "name": "default", "template": template("b") }]);
    saved.write("tokenizer_config.json", json!({ "chat_template": named }));
    assert_eq!(found(), "b");
    saved.write("chat_template.jinja", template("\u{feff}c{{ eos_token }}"));
    saved.write("special_tokens_map.json", json!({ "eos_token": { "content": "</s>" } }));
    assert_eq!(found(), "c</s>");
    std::fs::create_dir(saved.path().join("additional_chat_templates")).unwrap();
    saved.write("additional_chat_templates/default.jinja", template("d"));
    assert_eq!(found(), "d");
}

#[test]
fn a_template_that_cannot_render_does_not_load() {
    let endless =
        "{% for a in range(99999) %}{% for b in range(99999) %}{{ 'x' * 9999 and '' }}{% endfor %}{% endfor %}";
    let only_for = |test: &str, code: &str| {
        json!(format!("{{% for m in messages %}}{{{{ m.content }}}}{{{{ {code} if {test} }}}}{{% endfor %}}"))
    };
    for (template, message) in [
        (json!("{{ raise_exception('roles must alternate') }}"), "roles must alternate"),
        (json!("{% if %}"), "syntax error"),
        (json!(endless), "fuel"),
        (json!("{{ '%999999999999s' % 'x' }}"), "fuel"),
        (json!("no message"), "would drop the `content`"),
        (only_for("m.role == 'system'", "m.content + 1"), "string + number"),
        (only_for("m.role == 'tool'", "m.content | shout"), "shout"),
        (only_for("never", "m.content | urlize"), "`urlize`"),
        (only_for("never", "m.content.swapcase()"), "`swapcase`"),
        (json!(3), "should be a string"),
    ] {
        assert_refused(Chatter::load(&with_template(template)), &["tokenizer_config.json", message]);
    }
    let strict = only_for("messages[0].role != 'system'", "raise_exception('a system message comes first')");
    assert_refused(Chatter::new(strict).text(&[user("a")]), &["comes first"]);
}

/// `tools/fidelity/chats.py` writes the cases, and runs this.
#[test]
#[ignore = "needs published templates, and transformers' answers for them"]
fn published_templates_agree_with_transformers() {
    let cases = std::fs::read_to_string(std::env::var("CHAT_CASES").expect("tools/fidelity/chats.py sets it")).unwrap();
    let (mut same, mut refused, mut more, mut different) = (0, 0, 0, 0);
    for line in cases.lines() {
        let model: Value = serde_json::from_str(line).unwrap();
        let chatter = Chatter::of(&ModelFiles::Folder(Path::new(model["folder"].as_str().unwrap()).into()));
        for case in model["cases"].as_array().unwrap() {
            match judge(chatter.as_ref().map_err(ToString::to_string), case) {
                Ok(true) if case["text"].is_string() => same += 1,
                Ok(true) => more += 1,
                Ok(false) => refused += 1,
                Err(why) => {
                    different += 1;
                    println!("{}, {}: {why}", model["name"], case["name"]);
                }
            }
        }
    }
    println!(
        "{same} are the same. Where transformers fails or drops text, {refused} are refused and {more} are whole."
    );
    assert!(same > 0 && different == 0, "{different} differ");
}

/// Whether the case was rendered. It has no `text` if transformers fails on it, or drops one of its `needles`.
fn judge(chatter: Result<&Chatter, String>, case: &Value) -> Result<bool, String> {
    let rendered = chatter.and_then(|chatter| {
        let chat = chatter.template.render(case["messages"].as_array().unwrap(), case["options"].as_object().unwrap());
        let chat = chat.map_err(|error| error.to_string())?;
        Ok((chatter.tokenizer.encode_chat(&chat).unwrap(), chat.text))
    });
    let (mut ids, text) = match rendered {
        Err(_) if case["text"].is_null() || case["may_refuse"] == true => return Ok(false),
        rendered => rendered?,
    };
    if let Some(needle) = case["needles"].as_array().unwrap().iter().find(|it| !text.contains(it.as_str().unwrap())) {
        return Err(format!("{needle} is not in {text:?}"));
    }
    ids.retain(|id| case["only"].as_array().is_none_or(|only| only.contains(&json!(id))));
    match case["text"].as_str() {
        Some(theirs) if theirs != text => Err(format!("\n  ours   {text:?}\n  theirs {theirs:?}")),
        Some(_) if case["ids"] != json!(ids) => Err(format!("the ids differ for {text:?}")),
        _ => Ok(true),
    }
}
