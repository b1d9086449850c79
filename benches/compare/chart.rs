//! The ratios as bars.

use crate::results::Ratio;

const LEFT: f64 = 270.0;
const BARS_WIDTH: f64 = 430.0;
const ROW: usize = 20;
const TOP: usize = 36;

pub fn draw(ratios: &[Ratio]) -> String {
    let longest = ratios.iter().map(|ratio| ratio.value.max(ratio.target)).fold(1.0, f64::max);
    let length = |ratio: f64| (ratio / longest * BARS_WIDTH).round();
    let bar = |(row, Ratio { name, value, target }): (usize, &Ratio)| {
        let (y, width, tick) = (TOP + row * ROW, length(*value), LEFT + length(*target));
        let colour = if value >= target { "#2b7bba" } else { "#d9822b" };
        format!(
            "<g transform=\"translate(0 {y})\"><text x=\"{}\" y=\"12\" text-anchor=\"end\">{name}</text>\
             <rect x=\"{LEFT}\" width=\"{width}\" height=\"15\" fill=\"{colour}\"/>\
             <path d=\"M{tick} -1v17\" stroke=\"black\" stroke-width=\"2\"/>\
             <text x=\"{}\" y=\"12\">{value:.1}×</text></g>\n",
            LEFT - 8.0,
            tick.max(LEFT + width) + 6.0,
        )
    };
    let (bars, height): (String, _) =
        (ratios.iter().enumerate().map(bar).collect(), TOP + ratios.len() * ROW + 8);
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"760\" height=\"{height}\" font-family=\"sans-serif\" \
         font-size=\"12\">\n<rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n\
         <text x=\"380\" y=\"20\" text-anchor=\"middle\" font-weight=\"bold\">\
         The better peer's cost over kvatlas's. The black line is the target.</text>\n{bars}</svg>\n"
    )
}
