// Starts Swagger UI. This is a file because the content security policy allows no inline script.

SwaggerUIBundle({
  url: "openapi.json",
  dom_id: "#reference",
  deepLinking: true,
  defaultModelsExpandDepth: 0, // The list of all schemas is slow to draw.
  tryItOutEnabled: true,
  validatorUrl: null, // The default is an outside host.
});
