// Renders a trial's transcript and a case's attachments, for both the report and the widgets.

/** Create an element. Falsy children are skipped, and strings become text nodes, never HTML. */
function buildNode(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children.flat().filter(Boolean));
  return element;
}

/** Render a transcript from [role, text] steps. */
function renderTranscript(steps) {
  const renderStep = ([role, text]) => {
    const className = `ek-step ek-role-${role.replace(" ", "-")}`;
    return buildNode("div", className, buildNode("div", "ek-trial-caption", role), text);
  };
  return buildNode("div", "ek-steps", ...steps.map(renderStep));
}

/** Render attachments from [caption, base64 JPEG] previews. The JPEG is optional. */
function renderAttachments(previews) {
  const renderPreview = ([caption, jpegBase64]) => {
    const source = `data:image/jpeg;base64,${jpegBase64}`;
    const image = jpegBase64 && Object.assign(new Image(), { alt: caption, src: source });
    return buildNode("div", "ek-file", image, buildNode("div", "ek-trial-caption", caption));
  };
  return buildNode("div", "ek-files", ...previews.map(renderPreview));
}
