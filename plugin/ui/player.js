// Plays tracks in step. A video keeps the time if there is one, since it has the sound.

import { $, say } from "./dom.js";

const SEEK_BEYOND_SECONDS = 0.25;

/** Its `time` counts from each track's own start. */
let current = null;

/** A result comes last. */
export function start(tracks) {
  for (const { element } of current?.videos ?? []) element.pause();
  const moving = tracks.at(-1)?.duration ? tracks.filter((track) => track.duration) : [];
  const videos = moving.filter((track) => track.isVideo);
  const lead = videos.at(-1) ?? moving.at(-1);
  current = lead && { lead, videos, animations: moving.filter((track) => !track.isVideo), time: 0 };
  $("player").hidden = !current;
  if (!current) return;
  $("sound").parentElement.hidden = !videos.length;
  $("position").max = lead.duration;
  seek(0);
  setSound();
  setPlaying(!matchMedia("(prefers-reduced-motion: reduce)").matches);
  keepInStep(current);
}

async function keepInStep(show) {
  const { lead } = show;
  for (let before = performance.now(); show === current;) {
    const now = await new Promise(requestAnimationFrame);
    if (show !== current) return;
    const { duration } = lead;
    const passed = show.isPlaying ? Math.max(now - before, 0) / 1000 : 0;
    before = now;
    if (lead.isVideo) show.time = lead.element.currentTime - lead.start;
    else if (passed) show.time = (show.time + passed) % duration;
    if (show.time < -SEEK_BEYOND_SECONDS) seek(0); // it has looped to before its first frame
    show.time = Math.max(show.time, 0);
    for (const video of show.videos) if (video !== lead && !video.element.seeking) catchUp(video, show);
    const frames = show.animations.map((track) => track.frameAt(show.time / duration));
    // A track that has been closed meanwhile has no frame.
    for (const frame of await Promise.allSettled(frames)) frame.value?.();
    Object.assign($("position"), { max: duration, value: show.time });
    say("time", `${show.time.toFixed(1)} / ${duration.toFixed(1)} s`);
  }
}

/** Seeking stutters, so a small gap is closed by playing a little faster or slower. */
function catchUp({ element, start, duration }, { time, isPlaying }) {
  const gap = start + Math.min(time, duration) - element.currentTime;
  if (Math.abs(gap) > (isPlaying ? SEEK_BEYOND_SECONDS : 0.001)) element.currentTime = start + time;
  else element.playbackRate = Math.abs(gap) < 0.01 ? 1 : 1 + 3 * gap;
}

function seek(time) {
  current.time = time;
  for (const { element, start } of current.videos) element.currentTime = start + time;
}

function setPlaying(isPlaying) {
  current.isPlaying = isPlaying;
  $("play").textContent = isPlaying ? "Pause" : "Play";
  // `play` fails only if the video is paused or replaced before it begins.
  for (const { element } of current.videos) isPlaying ? element.play().catch(() => {}) : element.pause();
}

function setSound() {
  for (const video of current.videos) {
    Object.assign(video.element, { muted: !$("sound").checked || video !== current.lead, playbackRate: 1 });
  }
}

$("play").onclick = () => setPlaying(!current.isPlaying);
$("position").oninput = () => seek($("position").valueAsNumber);
$("sound").onchange = setSound;
