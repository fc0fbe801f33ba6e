//! What an editor is told of a file that has no sizes yet.

use tilewright_dsl::Survey;

fn survey(value: &str) -> Survey {
    let tensors = "x: [M, K] f32, codes: [M, K / 2] u8, scales: [M, K / 128] f16";
    Survey::of(&format!("kernel k({tensors}) {{ for m in tiles(M by BM) {{ let shown = {value} }} }}"))
}

#[test]
fn a_type_has_names_or_a_question_mark_and_never_a_made_up_size() {
    for (value, expected) in [
        ("x[m, :]", "[BM, K] f32"),
        ("x[m, 0:K / 2]", "[BM, K / 2] f32"),
        ("x[m, 0:352]", "[BM, 352] f32"),
        ("sort(x[m, :], 1)", "[BM, K] f32"),
        ("sort(x[m, 0:128], 1)", "[BM, 128] f32"),
        ("dequantize_int4(codes[m, :], scales[m, :], 8)", "[BM, K] f16"),
        ("scales[m, :]", "[BM, K / 128] f16"),
        ("reshape(x[m, :], [-1, 4])", "[K * BM / 4, 4] f32"),
        ("concat((x[0, :], x[1, :], x[2, :]), 0)", "[3 * K] f32"),
        ("split(x[m, :], 2, 1)", "([BM, K / 2] f32, [BM, K / 2] f32)"),
        ("x[m, 1:]", "[BM, ?] f32"),
        ("iota(cdiv(K, 128))", "[?] i32"),
        ("iota(minimum(K, 4096))", "[?] i32"),
        ("iota(minimum(K, 16))", "[?] i32"),
        ("1.0 / K", "f32 = ?"),
        ("K > 100", "bool = ?"),
        ("0.5", "f32 = 0.5"),
    ] {
        let survey = survey(value);
        let start = survey.text.find("shown").unwrap();
        assert_eq!(survey.types[&(start, start + "shown".len())], [expected], "{value}");
        assert!(survey.errors.is_empty(), "{value}");
    }
}

#[test]
fn an_error_has_no_made_up_size() {
    let errors = survey("x[m, 0:K / 2][:, :, None].T").errors;
    assert!(errors.len() == 1 && errors[0].message.contains("`[BM, K / 2, 1] f32`"), "{}", errors[0].message);
}
