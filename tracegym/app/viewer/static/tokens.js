// What the trainer saw of one step.

import { get, url } from "./api.js";
import { fill, h } from "./dom.js";
import { count, counted, notice, percent, signed, tab, table } from "./parts.js";
import { top } from "./transcript.js";

const PROMPT_TOKENS_AT_ONCE = 4000;
const NEIGHBOURS = 4;

export async function tokens(main, place) {
  const seen = await get("tokens", place);
  fill(main,
    top(seen, "/tokens"), steps(seen),
    seen.needs && notice(seen.ids ? `${seen.needs} Until then, these are the stored ids.` : seen.needs, "warn"),
    seen.why_no_advantage && notice(`${seen.why_no_advantage} So its advantage is not known.`),
    seen.no_loss && notice(`No token here carries loss. ${seen.no_loss}`),
    seen.ids?.length > 0 && h("section.card", key(seen), text(seen), reply(seen)),
  );
}

function steps({ key, step, steps }) {
  const near = Array.from({ length: 2 * NEIGHBOURS + 1 }, (_, at) => step - NEIGHBOURS + at);
  const shown = [...new Set([1, ...near, steps])].filter((each) => each >= 1 && each <= steps).sort((a, b) => a - b);
  const link = (each, at) => [at > 0 && each - shown[at - 1] > 1 && "…", tab(each, url("/tokens", { id: key, step: each }), each === step)];
  return steps > 0 && h("nav.tabs", { "aria-label": "Steps" }, h("span.quiet.small", "Step"), shown.map(link));
}

/** Whether the token at a place among all ids carries loss. */
function carries({ reply_from, no_loss, forks, forks_only }) {
  const places = new Set(forks?.map(([at]) => reply_from + at));
  return (at) => !no_loss && at >= reply_from && (!forks_only || places.has(at));
}

function pushed({ ids, pieces, reply_from, advantage, forks }) {
  const way = (value, what) => `${signed(value)}, so GRPO pushed to make ${what} ${value > 0 ? "more" : "less"} likely.`;
  const named = (at) => (pieces ? JSON.stringify(pieces[reply_from + at]) : `token ${ids[reply_from + at]}`);
  if (forks) return forks.map(([at, value]) => ` It parted from other rollouts at ${named(at)}, whose advantage is ${way(value, "it")}`).join("");
  return advantage ? ` Its advantage is ${way(advantage, "them")}` : "";
}

function key(seen) {
  const { ids, trainer, stored, tokenizer } = seen;
  const carrying = [...ids.keys()].filter(carries(seen)).length;
  const source = stored ? "These are the ids that the model saw and sampled." : `Rendered as ${trainer} renders it.`;
  return [
    h("div.row", h("span.key.loss", `${counted(carrying, "token")} with loss in ${trainer}`), h("span.key", `${count(ids.length - carrying)} without`)),
    h("p.quiet.small", `The model learns only to write the tokens with loss.${pushed(seen)} ${source}`, tokenizer && ` The tokenizer is that of ${tokenizer}.`),
  ];
}

function text(seen) {
  const [{ ids, pieces, reply_from }, hasLoss] = [seen, carries(seen)];
  const box = h("div.tokens", { tabindex: -1 });
  function from(first) {
    const spans = ids.slice(first).map((id, offset) => {
      const at = first + offset;
      const shown = pieces ? pieces[at].replaceAll("\n", "↵\n") : `${id} `;
      return h(hasLoss(at) ? "span.loss" : "span", { title: `token ${id}` }, shown || null);
    });
    const earlier = () => from(Math.max(0, first - PROMPT_TOKENS_AT_ONCE)).focus({ preventScroll: true });
    return fill(box, first > 0 && h("button.link", { onclick: earlier }, `Show more of the ${count(first)} earlier tokens`), spans);
  }
  return from(Math.max(0, reply_from - PROMPT_TOKENS_AT_ONCE));
}

function reply({ ids, pieces, reply_from, logprobs }) {
  const columns = [
    pieces && ["Text", "mono", (at) => JSON.stringify(pieces[reply_from + at])],
    ["Id", "number", (at) => ids[reply_from + at]],
    logprobs.length > 0 && ["Chance when sampled", "number", (at) => percent(Math.exp(logprobs[at] ?? -Infinity))],
  ];
  return h("details", h("summary", "The reply, token by token"), table(columns.filter(Boolean), [...ids.slice(reply_from).keys()]));
}
