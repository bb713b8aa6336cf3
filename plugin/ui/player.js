// Plays two tracks in step. A video keeps the time if there is one, since it has the sound.

import { $, say } from "./dom.js";

const SEEK_BEYOND_SECONDS = 0.25;

let current = null;

export function stop() {
  for (const video of current?.videos ?? []) video.pause();
  current = null;
  $("player").hidden = true;
}

/** The result comes last. */
export function start(tracks) {
  stop();
  if (!tracks.at(-1).duration) return;
  const moving = tracks.filter((track) => track.duration);
  const videos = moving.filter((track) => track.isVideo).map((track) => track.element);
  const duration = (moving.findLast((track) => track.isVideo) ?? moving.at(-1)).duration;
  current = { videos, duration, animations: moving.filter((track) => !track.isVideo), time: 0 };
  $("player").hidden = false;
  $("sound").parentElement.hidden = !videos.length;
  $("position").max = duration;
  seek(0);
  setSound();
  setPlaying(!matchMedia("(prefers-reduced-motion: reduce)").matches);
  keepInStep(current);
}

async function keepInStep(show) {
  for (let before = performance.now(); show === current;) {
    const now = await new Promise(requestAnimationFrame);
    if (show !== current) return;
    const [lead, follower] = show.videos.toReversed();
    const passed = show.isPlaying ? Math.max(now - before, 0) / 1000 : 0;
    show.time = lead?.currentTime ?? (passed ? (show.time + passed) % show.duration : show.time);
    before = now;
    if (follower && !follower.seeking) catchUp(follower, show);
    const frames = show.animations.map((track) => track.frameAt(show.time / show.duration));
    // A track that has been closed meanwhile has no frame.
    for (const frame of await Promise.allSettled(frames)) frame.value?.();
    $("position").value = show.time;
    say("time", `${show.time.toFixed(1)} / ${show.duration.toFixed(1)} s`);
  }
}

/** Seeking stutters, so a small gap is closed by playing a little faster or slower. */
function catchUp(video, { time, isPlaying }) {
  const gap = Math.min(time, video.duration) - video.currentTime;
  if (Math.abs(gap) > (isPlaying ? SEEK_BEYOND_SECONDS : 0.001)) video.currentTime = time;
  else video.playbackRate = Math.abs(gap) < 0.01 ? 1 : 1 + 3 * gap;
}

function seek(time) {
  current.time = time;
  for (const video of current.videos) video.currentTime = time;
}

function setPlaying(isPlaying) {
  current.isPlaying = isPlaying;
  $("play").textContent = isPlaying ? "Pause" : "Play";
  // `play` fails only if the video is paused or replaced before it begins.
  for (const video of current.videos) isPlaying ? video.play().catch(() => {}) : video.pause();
}

function setSound() {
  for (const video of current.videos) {
    video.muted = !$("sound").checked || video !== current.videos.at(-1);
    video.playbackRate = 1;
  }
}

$("play").onclick = () => setPlaying(!current.isPlaying);
$("position").oninput = () => seek($("position").valueAsNumber);
$("sound").onchange = setSound;
