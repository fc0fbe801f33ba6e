//! Time against tokens as SVG, with both axes logarithmic.

const WIDTH: f64 = 680.0;
const HEIGHT: f64 = 380.0;
/// The edges of the plot.
const LEFT: f64 = 64.0;
const RIGHT: f64 = WIDTH - 20.0;
const TOP: f64 = 34.0;
const BOTTOM: f64 = HEIGHT - 44.0;
/// The least distances between the labels of an axis.
const LABEL_WIDTH: f64 = 36.0;
const LABEL_HEIGHT: f64 = 20.0;

/// Its name, which is also its class in the style sheet, and its microseconds for each token count.
pub type Series = (&'static str, Vec<(u32, f64)>);

/// Maps the logarithms of `values`, with some room on either side, onto a range of pixels.
fn scale(values: impl Iterator<Item = f64>, room: f64, [from, to]: [f64; 2]) -> impl Fn(f64) -> f64 {
    let (low, high) = values.fold((f64::INFINITY, 0.0), |(low, high), it| (it.min(low), it.max(high)));
    let (low, high) = ((low / room).ln(), (high * room).ln());
    move |value| from + (to - from) * (value.ln() - low) / (high - low)
}

/// Those of `ticks` whose labels are at least `gap` from the one before.
fn spaced(ticks: impl Iterator<Item = (f64, String)>, gap: f64) -> impl Iterator<Item = (f64, String)> {
    let mut last = f64::INFINITY;
    ticks.filter(move |&(at, _)| (at - last).abs() >= gap && std::mem::replace(&mut last, at) != at)
}

/// The first series has every token count.
pub fn chart(series: &[Series]) -> String {
    let points = || series.iter().flat_map(|(_, points)| points).filter(|(_, us)| *us > 0.0);
    let x = scale(points().map(|(tokens, _)| f64::from(*tokens)), 1.15, [LEFT, RIGHT]);
    let y = scale(points().map(|(_, us)| *us), 1.5, [BOTTOM, TOP]);
    let mut svg = format!("<svg viewBox='0 0 {WIDTH} {HEIGHT}' role='img' aria-label='Time against tokens'>");

    let round =
        (-2..10).flat_map(|power| [1, 2, 5].map(|digit| format!("{digit}e{power}"))).flat_map(|it| it.parse::<f64>());
    let times = round.map(|us| (y(us), us.to_string())).filter(|(at, _)| (TOP..=BOTTOM).contains(at));
    for (at, label) in spaced(times, LABEL_HEIGHT) {
        svg += &format!("<line x1='{LEFT}' x2='{RIGHT}' y1='{at:.1}' y2='{at:.1}'/>");
        svg += &format!("<text x='{}' y='{at:.1}' dy='4' text-anchor='end'>{label}</text>", LEFT - 6.0);
    }
    for (at, label) in
        spaced(series[0].1.iter().map(|&(tokens, _)| (x(tokens.into()), tokens.to_string())), LABEL_WIDTH)
    {
        svg += &format!("<line x1='{at:.1}' x2='{at:.1}' y1='{TOP}' y2='{BOTTOM}'/>");
        svg += &format!("<text x='{at:.1}' y='{}' text-anchor='middle'>{label}</text>", BOTTOM + 17.0);
    }
    svg += &format!("<text x='{}' y='{}' text-anchor='middle'>tokens</text>", LEFT.midpoint(RIGHT), HEIGHT - 6.0);
    svg += &format!("<text x='{}' y='20' text-anchor='end'>µs</text>", LEFT - 6.0);

    for ((name, points), place) in series.iter().zip(0..) {
        let placed =
            points.iter().filter(|(_, us)| *us > 0.0).map(|&(tokens, us)| (x(tokens.into()), y(us), tokens, us));
        let line: String = placed.clone().map(|(x, y, ..)| format!("{x:.1},{y:.1} ")).collect();
        svg += &format!("<g class='{name}'><polyline points='{line}'/>");
        for (x, y, tokens, us) in placed {
            svg += &format!(
                "<circle cx='{x:.1}' cy='{y:.1}' r='3'><title>{name}: {us} µs at {tokens} tokens</title></circle>"
            );
        }
        let key = RIGHT - 250.0 + 90.0 * f64::from(place);
        svg += &format!(
            "<polyline points='{key},16 {},16'/><text x='{}' y='20'>{name}</text></g>",
            key + 24.0,
            key + 30.0
        );
    }
    svg + "</svg>"
}
