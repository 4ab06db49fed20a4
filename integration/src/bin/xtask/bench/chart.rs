//! Draws the proxies side by side, as SVG.

use super::samples::{Figure, PROXIES, Samples};

/// The title, load and measure of each panel, row by row.
const PANELS: [(&str, &str, &str); 4] = [
    ("Added to the median call, 1 caller", "small-1", "p50"),
    ("Proxy's CPU a call, 1 caller", "small-1", "cpu"),
    ("Added to the median call, 32 callers", "small-32", "p50"),
    ("Proxy's CPU a call, 32 callers", "small-32", "cpu"),
];
const CORNERS: [(u32, u32); 4] = [(20, 70), (420, 70), (20, 240), (420, 240)];
/// Where the bars begin in a panel, and how far the longest reaches from there.
const LABELS: f64 = 120.0;
const LONGEST: f64 = 190.0;

/// `None` if the proxies were not measured.
pub(super) fn proxies(samples: &Samples) -> Option<String> {
    let mut panels = String::new();
    for ((title, load, measure), (x, y)) in PANELS.into_iter().zip(CORNERS) {
        let figures = PROXIES
            .iter()
            .map(|(route, _)| samples.added(load, route, measure));
        let bars = bars(&figures.collect::<Option<Vec<_>>>()?);
        panels += &format!(
            "<g transform='translate({x} {y})'>\n<text font-weight='bold'>{title}</text>\n{bars}</g>\n"
        );
    }
    Some(format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 820 400' width='820' \
         font-family='sans-serif' font-size='13' fill='#1f2328'>\n\
         <title>The cost of a small call through each proxy</title>\n\
         <rect width='820' height='400' fill='#fff'/>\n\
         <text x='20' y='30' font-size='15'>The cost of a Version call, in µs. \
         Shorter is better; the lines span the quartiles.</text>\n{panels}</svg>\n"
    ))
}

fn bars(figures: &[Figure]) -> String {
    let widest = figures
        .iter()
        .map(|figure| figure.high)
        .fold(f64::MIN_POSITIVE, f64::max);
    let length = |value: f64| value.max(0.0) / widest * LONGEST;
    let rows = figures.iter().zip(PROXIES).zip((14..).step_by(24));
    let rows = rows.map(|((figure, (route, name)), top)| {
        let colour = match route {
            "cri-shim" => "#0969da",
            "socat" => "#d8dee4",
            _ => "#9aa4af",
        };
        let middle = top + 9;
        let baseline = top + 14;
        let width = length(figure.median);
        let low = length(figure.low);
        let high = length(figure.high);
        format!(
            "<text y='{baseline}'>{name}</text>\
             <rect x='{LABELS}' y='{top}' width='{width:.1}' height='18' fill='{colour}'/>\
             <path d='M{:.1} {middle}H{:.1}' stroke='#1f2328'/>\
             <text x='{:.1}' y='{baseline}'>{:.1}</text>\n",
            LABELS + low,
            LABELS + high,
            LABELS + high + 6.0,
            figure.median,
        )
    });
    rows.collect()
}
