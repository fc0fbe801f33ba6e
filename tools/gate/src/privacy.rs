//! Keeps host names and paths out of records, which are made to be shared.

use regex::Regex;
use std::path::{self, Path};
use std::sync::LazyLock;

/// Strings that must not appear in a record, each with its replacement.
#[derive(Default)]
pub struct Secrets(Vec<(String, String)>);

impl Secrets {
    /// Hides all of a path but its last component. A path that is registered here may be relative, or contain spaces.
    pub fn path(&mut self, path: &Path) {
        let whole = [Some(path.to_owned()), path::absolute(path).ok()].into_iter().flatten();
        for folder in whole.filter_map(|path| Some(path.parent().filter(|it| it.parent().is_some())?.to_owned())) {
            self.0.push((format!("{}/", folder.display()), String::new()));
        }
        self.0.sort_by_key(|(secret, _)| std::cmp::Reverse(secret.len()));
    }

    pub fn url(&mut self, url: &str) {
        let host = url.parse::<ureq::http::Uri>().ok().and_then(|uri| uri.host().map(String::from));
        self.0.extend(host.map(|host| (host, "HOST".into())));
    }

    pub(crate) fn remove_from(&self, text: &str) -> String {
        static PLACES: LazyLock<[Regex; 2]> = LazyLock::new(|| {
            [r#"\b[a-z]+://[^\s"'`]*[^\s"'`:;,.]"#, r#"(^|[\s"'`(=])(?:~|\.\.?)?(?:/[^\s/"'`]+)*/([^\s/])"#]
                .map(|pattern| Regex::new(pattern).expect("it is well formed"))
        });
        let known = self.0.iter().fold(PLACES[0].replace_all(text, "URL").into_owned(), |text, (secret, stand_in)| {
            // Match only at the start of a word: a folder `a/` must not match within `sm_90a/`.
            let pattern = Regex::new(&format!(r#"(^|[\s"'`(=]){}"#, regex::escape(secret)));
            pattern
                .map_or(String::new(), |pattern| pattern.replace_all(&text, format!("${{1}}{stand_in}")).into_owned())
        });
        PLACES[1].replace_all(&known, "$1$2").into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_keep_their_last_part_and_hosts_nothing() {
        let mut secrets = Secrets::default();
        ["/srv/My Models/granite", "a/tables"].map(Path::new).into_iter().for_each(|path| secrets.path(path));
        secrets.url("http://gpu7.example:8000/v1");
        for (text, clean) in [
            ("/srv/My Models/granite/config.json: cut short", "granite/config.json: cut short"),
            ("a/tables/sm_90a/x.toml:7: wrong", "tables/sm_90a/x.toml:7: wrong"),
            ("cannot read `/home/me/k.tile` or ../me/j.tile", "cannot read `k.tile` or j.tile"),
            ("from https://mirror.example/x: cannot resolve gpu7.example", "from URL: cannot resolve HOST"),
            ("3 / 4 of gemm/edges in 5 GB/s", "3 / 4 of gemm/edges in 5 GB/s"),
        ] {
            assert_eq!(secrets.remove_from(text), clean);
        }
    }
}
